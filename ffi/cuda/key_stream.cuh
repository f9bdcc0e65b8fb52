// Streams a multi-bit key through shared memory, a few fragments ahead of the warps that use it.
//
// Each thread copies only what it will itself hand to the tensor cores, so no thread waits for
// another.
#pragma once

#include "monomials.cuh"

namespace jaxfhe::cuda {

// One thread's view of one of a step's two turns, in which each of kWarps warps reads its own run
// of the key's fragments.
template <int kWarps>
class KeyStream {
 public:
  static constexpr int kRun = kPoints / 2 / kWarps;
  static constexpr int kBuffered = 8, kTogether = 4;  // fragments held, and waited for at once
  using Buffers = double2[kWarps][kBuffered][kFragmentPoints];

  JAXFHE_DEVICE KeyStream(Buffers& buffers, const Job& job, int step, int turn, int thread)
      : buffer_(&buffers[thread / 32][0][thread % 32]),
        run_(tuned_spectra(job.key) + size_t(2 * step + turn) * kTurnPoints +
             thread / 32 * kRun * kFragmentPoints + thread % 32),
        is_last_(2 * step + turn + 1 == 2 * (job.geometry.lwe_dimension / kGrouping)) {}

  // Comes before the first turn. Each turn then starts the first copies of the next.
  JAXFHE_DEVICE void start() const {
#pragma unroll
    for (int n = 0; n < kBuffered - kTogether; n += kTogether) request(n);
  }

  // This thread's share of the nth fragment. It is called for each n in order.
  JAXFHE_DEVICE void read(double (&share)[4], int n) const {
    if (n % kTogether == 0) {
      request(n + kBuffered - kTogether);
      await_all_copies_but<kBuffered / kTogether - 1>();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const double2 pair = buffer_[n % kBuffered * kFragmentPoints + 32 * i];
      share[2 * i] = pair.x, share[2 * i + 1] = pair.y;
    }
  }

 private:
  static constexpr int kTurnPoints = kMultiBitStepPoints / 2;

  JAXFHE_DEVICE void request(int first) const {
#pragma unroll
    for (int n = first; n < first + kTogether; ++n) {
      const int fragment = n % kRun / 4 * 4 + quarter_at(n % 4);
      const double2* const source = run_ + n / kRun * kTurnPoints + fragment * kFragmentPoints;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (n < kRun || !is_last_)
          start_copy(buffer_[n % kBuffered * kFragmentPoints + 32 * i], source[32 * i]);
      }
    }
    end_copy_group();
  }

  double2* const buffer_;
  const double2* const run_;
  const bool is_last_;
};
// The blocks share out fetching one step's key into L2. One thread of each calls this.
JAXFHE_DEVICE void prefetch_step(const Job& job, int step) {
  constexpr int kShares = 64, kShare = kMultiBitStepPoints / kShares;
  const double2* const spectra = tuned_spectra(job.key) + size_t(step) * kMultiBitStepPoints;
  bulk_prefetch_l2(spectra + blockIdx.x % kShares * kShare, kShare * sizeof(double2));
}

}  // namespace jaxfhe::cuda
