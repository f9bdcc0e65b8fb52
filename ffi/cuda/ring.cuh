// The scratch of a multi-bit wave: a ring of bundles, small enough to stay in the L2 cache.
//
// A step's bundle (monomials.cuh) does not depend on the accumulator, so other multiprocessors
// build it (bundles.cuh) a few steps ahead of the rotation.
// Two counters for each step keep the two sides in order. Each side waits only for earlier
// work of the other, and a cooperative launch has every block resident, so neither can starve.
#pragma once

#include <algorithm>

#include "key.h"
#include "ptx.cuh"

namespace jaxfhe::cuda {

constexpr int kMaxTiles = kMaxMultiBitRows / kTileRows;

// A bundle is laid out for the warps that read it. The builders write a frequency's four entries
// together; they are permuted so that the lanes that read them miss each other's banks.
constexpr int kBundlePoints = 4 * kPoints;
JAXFHE_DEVICE constexpr int bundle_lane_slot(int lane, int entry) {
  return 4 * lane + (entry ^ (lane >> 1 & 3));
}

// The layout for rotate_row.cuh: [band][quarter][lane][entry].
struct RowBundle {
  static JAXFHE_DEVICE constexpr int slot(int band, int lane, int quarter, int entry) {
    return 512 * band + 128 * quarter + bundle_lane_slot(lane, entry);
  }
  static JAXFHE_DEVICE constexpr int slot(int k, int entry) {
    return slot(k % kBands, frequency_lane(k), k / 256, entry);
  }
};

struct Ring {
  struct Progress {
    alignas(64) unsigned built;    // of kTasks
    alignas(64) unsigned fetched;  // of `readers`
  };

  double2* bundles;    // [step mod depth][row][slot]
  Progress* progress;  // [step]
  uint2* degrees;      // [step][tile][row in tile][4]: four 16-bit degrees each
  int depth, steps, rows;
  int tiles;    // of kTileRows rows, the last perhaps part-filled
  int readers;  // of the bundles of one step

  static constexpr int kTasks = kPoints / 4;  // that write the bundles of one step

  // As deep as 20 MiB of bundles allow. More would not stay in L2, where the two halves of the
  // cache each keep a copy; a ring of less than four steps leaves both sides waiting.
  static constexpr int kBundles = 320, kMaxDepth = 16;

  static size_t bytes(int steps, int rows) {
    return bundle_bytes(rows) +
           size_t(steps) * (sizeof(Progress) + tile_count(rows) * 32 * sizeof(uint2));
  }

  Ring(const Job& job, int readers_per_row)
      : depth(std::min(kMaxDepth, kBundles / job.rows)),
        steps(job.geometry.steps()),
        rows(job.rows),
        tiles(tile_count(rows)),
        readers(rows * readers_per_row) {
    bundles = static_cast<double2*>(job.scratch);
    progress = reinterpret_cast<Progress*>(static_cast<char*>(job.scratch) + bundle_bytes(rows));
    degrees = reinterpret_cast<uint2*>(progress + steps);
  }

  JAXFHE_DEVICE double2* bundle(int slot, int row) const {
    return bundles + (slot * rows + row) * kBundlePoints;
  }

 private:
  static int tile_count(int rows) { return (rows + kTileRows - 1) / kTileRows; }
  static size_t bundle_bytes(int rows) {
    return std::min(kBundles, kMaxDepth * rows) * sizeof(double2[kBundlePoints]);
  }
};

// What a block of the grid does. A few may do nothing.
template <int kSms>
struct Role {
  int row, rows, builder, builders;

  JAXFHE_DEVICE explicit Role(int rows)
      : rows(rows), builders(builder_count(gridDim.x, rows, kSms)) {
    // Neighbouring blocks share a path to L2, so where rows need no neighbours, builders get the
    // odd blocks. That is worth a fifth of the speed.
    const int block = blockIdx.x, blocks = gridDim.x;
    const int place = kSms == 1 ? block / 2 + block % 2 * ((blocks + 1) / 2) : block;
    row = place / kSms;
    builder = place - (blocks - builders);
  }
  JAXFHE_DEVICE bool rotates() const { return row < rows; }
  JAXFHE_DEVICE bool builds() const { return builder >= 0; }
};

// The rotation's side of the ring: one row's source, as feeds.cuh describes.
template <bool kByCopyEngine>
class RingSource {
 public:
  static constexpr int kGgswPoints = kBundlePoints;
  static constexpr bool kRecycled = true;
  static JAXFHE_DEVICE int slot(int band, int lane, int quarter, int entry) {
    return RowBundle::slot(band, lane, quarter, entry);
  }

  JAXFHE_DEVICE RingSource(const Ring& ring, int row) : ring_(ring), row_(row) {}

  JAXFHE_DEVICE const double2* await(int step) const {
    const double2* const bundle = ring_.bundle(step % ring_.depth, row_);
    await_count(&ring_.progress[step].built, Ring::kTasks);
    if constexpr (kByCopyEngine) fence_for_bulk_copies();
    return bundle;
  }

  JAXFHE_DEVICE void release(int step) const {
    // A bulk copy has been seen to finish, so there is nothing left to order.
    (kByCopyEngine ? count_relaxed : count_release)(&ring_.progress[step].fetched);
  }

 private:
  const Ring& ring_;
  int row_;
};

}  // namespace jaxfhe::cuda
