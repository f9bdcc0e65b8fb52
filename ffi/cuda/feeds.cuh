// How each step's GGSW reaches the warps of a latency kernel.
//
// A *source* says where a GGSW is in global memory, and when it may be read:
//   kGgswPoints    its size
//   kRecycled      whether its memory is used again, so that release() matters
//   slot(...)      where a band, lane, quarter and entry lie within it
//   await(step)    returns its address once it is ready
//   release(step)  says that one of its readers has finished with it
//
// A *feed* stands between a source and the threads that compute. In every step each of them calls
// await(step), reads from the address that it returns, and calls release(step).
//
// With two levels, each level of a GGSW counts as a step here, the low one first.
#pragma once

#include "rotate_row.cuh"

namespace jaxfhe::cuda {

// The source of a classical rotation: the key itself, which is always ready.
struct KeySource {
  static constexpr int kGgswPoints = kClassicalGgswPoints;
  static constexpr bool kRecycled = false;
  static JAXFHE_DEVICE int slot(int band, int lane, int quarter, int entry) {
    return classical_slot(band, lane, quarter, entry);
  }

  const double2* spectra;

  JAXFHE_DEVICE const double2* await(int step) const {
    return spectra + size_t(step) * kClassicalGgswPoints;
  }
  JAXFHE_DEVICE void release(int) const {}
};

// Hopper's feed, which lives in shared memory. A thread that does nothing else has the copy engine
// bring this block's part of each GGSW, up to two steps ahead, so that the row never waits for
// global memory.
template <int kPartPoints, int kWarps>
class alignas(128) StagedFeed {
 public:
  // The caller then synchronises the block.
  JAXFHE_DEVICE void initialize() {
    if (threadIdx.x < 2) {
      filled_[threadIdx.x].initialize();
      emptied_[threadIdx.x].initialize(kWarps);
    }
  }

  // The fetching thread's whole work.
  template <class Source>
  JAXFHE_DEVICE void fetch_all(Source source, int steps, int part) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const double2* const ggsw = source.await(step);
      if (step >= 2) emptied_[step & 1].wait(step / 2 - 1);
      bulk_load(stages_[step & 1], ggsw + part * kPartPoints, sizeof stages_[0], filled_[step & 1]);
      if constexpr (Source::kRecycled) {
        await(step);
        source.release(step);
      }
    }
  }

  JAXFHE_DEVICE const double2* await(int step) {
    filled_[step & 1].wait(step >> 1);
    return stages_[step & 1];
  }
  // The warp has synchronised since it used what it read, so one lane can speak for all.
  JAXFHE_DEVICE void release(int step) {
    if (threadIdx.x % 32 == 0) emptied_[step & 1].arrive();
  }

 private:
  double2 stages_[2][kPartPoints];  // for even and odd steps
  Arrival filled_[2], emptied_[2];
};

// rotate_row.cuh in the form that StagedRow takes.
template <int kSmCount, bool kMultiBit, class Source, int kLevels = 1>
struct EightWarpRow : RowShared<kSmCount, kLevels> {
  static constexpr int kSms = kSmCount;

  static JAXFHE_DEVICE int ggsw_count(const Job& row) {
    return kLevels * step_count<kMultiBit>(row);
  }
  template <class Feed>
  JAXFHE_DEVICE void rotate(const Job& row, const Dft8Twiddles& pass1, Feed& feed) {
    rotate_row<kSms, kMultiBit, Source>(row, pass1, *this, feed);
  }
};

// The shared memory of a block that runs its part of a row with a StagedFeed. `Row` is the rest of
// that memory, with kSms blocks to a row, and kWarps that rotate in each.
template <class Row, class Source, int kThreads>
struct StagedRow {
  static constexpr int kSms = Row::kSms, kWarps = Row::kWarps;
  static constexpr int kBlockThreads = kThreads;
  static_assert(kThreads > 32 * kWarps && kThreads % 128 == 0, "the last warp fetches");

  Row row;
  StagedFeed<Source::kGgswPoints / kSms, kWarps> feed;  // 128 KiB or so, divided among the blocks

  JAXFHE_DEVICE void initialize() {
    row.initialize();
    feed.initialize();
  }

  // Called by all of the row's blocks, once they have been initialised and have synchronised.
  JAXFHE_DEVICE void rotate(const Job& job, const Dft8Twiddles& pass1, const Source& source) {
    // More than eight warps start with too few registers for those that rotate.
    if (warp_index() < (kWarps < 4 ? 4 : kWarps)) {
      if constexpr (kThreads > 256)
        grow_registers<(kWarps <= 4 ? 248 : kThreads == 384 ? 240 : 232)>();
      if (kWarps >= 4 || warp_index() < kWarps) row.rotate(job, pass1, feed);
    } else {
      if constexpr (kThreads > 256) shrink_registers<24>();
      if (threadIdx.x == kThreads - 32)
        feed.fetch_all(source, Row::ggsw_count(job), blockIdx.x % kSms);
      __syncwarp();
    }
    if constexpr (kSms > 1) cluster_sync();  // no block leaves while its stores are on their way
  }
};

// The feed of other cards, for one block a row: loads straight to the registers.
template <class Source>
class DirectFeed {
 public:
  JAXFHE_DEVICE explicit DirectFeed(const Source& source) : source_(source) {}

  JAXFHE_DEVICE const double2* await(int step) { return source_.await(step); }
  JAXFHE_DEVICE void release(int step) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) source_.release(step);
  }

 private:
  Source source_;
};

}  // namespace jaxfhe::cuda
