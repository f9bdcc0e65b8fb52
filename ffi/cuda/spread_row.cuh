// One multi-bit row spread as thinly as pays: sixteen warps of 4 points a thread, on a cluster.
//
// rotate_row.cuh has eight warps, and so leaves schedulers idle when a row has more than two
// multiprocessors. Its terms hold here. At *home* a warp owns 128 coefficients of one polynomial,
// and in its *band* 64 frequencies of both. Let p be the polynomial, j the folded point and k the
// frequency. Bits are listed lowest first. A warp's number is j0 p j2 j3 at home, and k0 k1 k3 k4
// in its band.
//
//   pass  role  transforms bits     the lanes then hold   and the registers
//   1     home  9, 8 of j           j7 j4 j1 j5 j6        k0 k1
//   2     home  7, then 6, 5 of j   k2 j1 j4 k0 k1        k3 k4
//         ----  to the bands: every warp sends 8 points to every warp
//   3     band  4, then 3, 2 of j   k5 k2 j1 j0 p         k6 k7
//   4     band  1, then 0 of j      k8 k5 k2 k6 k7        k9 p
//         ----  the product
//   5     band  9 of k              the same              j0 p
//   6     band  8, then 7, 6 of k   j1 k2 k5 j0 p         j2 j3
//         ----  home again
//   7     home  5, then 4, 3 of k   j4 j1 k2 k0 k1        j5 j6
//   8     home  2, then 1, 0 of k   j7 j4 j1 j5 j6        j8 j9
//
// Between the other passes a warp transposes its own points. Every pass that loads its points
// transforms a single bit as it does so: two adjacent lanes read the same pair, and keep one output
// each.
#pragma once

#include "butterflies.cuh"
#include "exchange.cuh"
#include "ring.cuh"
#include "torus.cuh"

namespace jaxfhe::cuda {

constexpr int kSpreadWarps = 16;

using Quad = double2[4];

// A bundle is [band][k9][lane of pass 4][entry]; see ring.cuh.
struct SpreadBundle {
  static JAXFHE_DEVICE constexpr int slot(int band, int lane, int k9, int entry) {
    return 256 * band + 128 * k9 + bundle_lane_slot(lane, entry);
  }
  static JAXFHE_DEVICE constexpr int slot(int k, int entry) {
    const int lane = (k >> 8 & 1) + 2 * (k >> 5 & 1) + 4 * (k >> 2 & 1) + 8 * (k >> 6 & 3);
    return slot((k & 3) + 4 * (k >> 3 & 3), lane, k >> 9, entry);
  }
};

// ---- Twiddles

// Those of one thread, named for their passes and in the forms of key.h. They are made while the
// row waits for its first bundle. No root has a cosine of exactly 0: see key.cc.
struct SpreadTwiddles {
  struct Pass {
    Twiddle half;
    Radix4Twiddles radix4;
  };

  Pass pass2, pass3, pass6, pass7, pass8;
  Twiddle half4, radix2_of_pass4;

  JAXFHE_DEVICE SpreadTwiddles(const double2* roots, int warp, int lane) {
    const auto root = [&](int e) { return roots[e & (2 * kSize - 1)]; };
    const auto twiddle = [&](int e) { return Twiddle{root(e).x, root(e).y / root(e).x}; };
    const auto pass = [&](int half, int e) {
      const Twiddle third{root(3 * e).x / root(e).x, twiddle(3 * e).tan};
      return Pass{twiddle(half), {twiddle(e), twiddle(2 * e), third}};
    };
    const int bit0 = lane & 1, bit1 = lane >> 1 & 1, bit2 = lane >> 2 & 1, top = lane >> 3;

    // Bit b of j takes zeta^((1 + 4k) 2^b), with the bits of k that are known by then.
    const int band = (warp & 3) + 8 * (warp >> 2);
    const int point2 = 1 + 4 * (top + 4 * bit0);
    const int point3 = 1 + 4 * (band + 4 * bit1 + 32 * bit0);
    const int point4 = 1 + 4 * (band + 4 * bit2 + 32 * bit1 + 64 * top + 256 * bit0);
    pass2 = pass(point2 << 7, point2 << 5);
    pass3 = pass(point3 << 4, point3 << 2);
    half4 = twiddle(point4 << 1), radix2_of_pass4 = twiddle(point4);

    // Bit b of k takes zeta^(4j 2^b). Up to bit 4, one more zeta^(2^b) cancels the key's factor.
    const int point6 = 4 * ((top & 1) + 2 * bit0);
    const int point7 = 4 * (home_of(warp) + 2 * bit1 + 16 * bit0);
    const int point8 = 4 * first_point(warp, lane);
    pass6 = pass(point6 << 8, point6 << 6);
    pass7 = pass(point7 << 5, (point7 + 1) << 3);
    pass8 = pass((point8 + 1) << 2, point8 + 1);
  }

  static JAXFHE_DEVICE int home_of(int warp) { return (warp & 1) + (warp & 12); }
  // The first of the folded points j + 256 r that a thread holds after pass 8.
  static JAXFHE_DEVICE int first_point(int warp, int lane) {
    return home_of(warp) + (lane >> 1 & 2) + 8 * (lane & 2) + 4 * (lane & 24) + 128 * (lane & 1);
  }
};

// ---- Moving points
//
// A warp loads its 128 points from 16 *runs* of 8. Register r takes them from runs 4 r to 4 r + 3,
// and the bit that it transforms while loading is the top bit of the place in a run.

// Odd runs have their halves exchanged, which spares the readers' banks.
JAXFHE_DEVICE constexpr int run_slot(int run, int place) {
  return 8 * run + (place ^ 4 * (run & 1));
}

JAXFHE_DEVICE void load_runs(Quad& x, const double2* runs, int lane, Twiddle half) {
  const double2* const low = runs + run_slot(lane >> 3, lane >> 1 & 3);
  const double2* const high = runs + run_slot(lane >> 3, 4 + (lane >> 1 & 3));
#pragma unroll
  for (int r = 0; r < 4; ++r) x[r] = half_butterfly(low[32 * r], high[32 * r], half);
}

JAXFHE_DEVICE void run_pass(Quad& x, const double2* runs, int lane, const SpreadTwiddles::Pass& w) {
  load_runs(x, runs, lane, w.half);
  radix4(x[0], x[1], x[2], x[3], w.radix4);
}

// Stores for the warp's own next pass, which transforms bit `kLoaded` of the lane while loading,
// and has the lane's top two bits in its registers.
template <int kLoaded>
JAXFHE_DEVICE void store_runs(double2* runs, const Quad& x, int lane) {
  static_assert(kLoaded == 0 || kLoaded == 2);
  const int place = kLoaded == 2 ? lane & 7 : 4 * (lane & 1) + (lane & 2) + (lane >> 2 & 1);
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 4; ++r) runs[run_slot(4 * (lane >> 3) + r, place)] = x[r];
  __syncwarp();
}

// Each inbox has a run for each sender. As in exchange.cuh, none needs a barrier against being
// overwritten.
using SpreadInbox = Inbox<8 * kSpreadWarps>;

// Sends x[r] to the warp whose number is the lane's top two bits, and then r.
template <int kWarps>
JAXFHE_DEVICE void send_runs(SpreadInbox (&inboxes)[kWarps], const Quad& x, int warp, int lane) {
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int to = 4 * r + (lane >> 3);
    inboxes[to % kWarps].store_in_peer(to / kWarps, run_slot(warp, lane & 7), x[r]);
  }
  if (lane == 0) inboxes[warp % kWarps].arrival.expect(sizeof(SpreadInbox::points));
}

// ---- The rotation

// The shared memory and the work of one of the kSms blocks that rotate a row. See StagedRow.
template <int kSmCount>
class SpreadRow {
 public:
  static constexpr int kSms = kSmCount, kWarps = kSpreadWarps / kSms;

  static JAXFHE_DEVICE int ggsw_count(const Job& row) {
    return row.geometry.lwe_dimension / kGrouping;
  }

  // The caller then synchronises all of the row's blocks.
  JAXFHE_DEVICE void initialize() {
    if (threadIdx.x < kWarps) {
      band_[threadIdx.x].arrival.initialize();
      home_[threadIdx.x].arrival.initialize();
    }
  }

  // Called by the first kWarps warps of each block. As in rotate_row.cuh, only digits are kept.
  template <class Feed>
  JAXFHE_DEVICE void rotate(const Job& row, const Dft8Twiddles& first_pass, Feed& feed) {
    const int own = warp_index(), lane = threadIdx.x % 32;
    const int warp = blockIdx.x % kSms * kWarps + own;
    const int polynomial = warp >> 1 & 1, first = SpreadTwiddles::first_point(warp, lane);
    const TunedTables& tables = tuned_tables(row.key);
    const SpreadTwiddles w(tables.roots, warp, lane);
    const TopDigit digit(row.geometry.base_log);
    const double base = 1 << row.geometry.base_log;
    const int steps = ggsw_count(row);

    Quad x;
    Twiddle untwist[4];  // which leaves points in units of one digit
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const uint2 words = first_accumulator(row, polynomial, first + 256 * r);
      x[r] = {digit.of<Convert::kByUnit>(words.x), digit.of<Convert::kByUnit>(words.y)};
      untwist[r] = tables.throughput.untwist[first + 256 * r];
      untwist[r].cos *= base * 0x1p-32;
    }

#pragma unroll 1
    for (int step = 0;; ++step) {
      radix4(x[0], x[1], x[2], x[3], first_pass.radix4);
      store_runs<0>(runs_[own], x, lane);
      run_pass(x, runs_[own], lane, w.pass2);
      send_runs(band_, x, warp, lane);

      double2 bundle[2][4];  // [k9][entry], read while the points travel
      const double2* const staged = feed.await(step);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bundle[i / 4][i % 4] = staged[SpreadBundle::slot(own, lane, i / 4, i % 4)];
      band_[own].arrival.wait_for_peers(step);
      run_pass(x, band_[own].points, lane, w.pass3);
      store_runs<2>(runs_[own], x, lane);
      load_runs(x, runs_[own], lane, w.half4);
      finish_and_multiply(x, w.radix2_of_pass4, bundle);
      store_runs<0>(runs_[own], x, lane);
      run_pass(x, runs_[own], lane, w.pass6);
      send_runs(home_, x, warp, lane);

      feed.release(step);
      home_[own].arrival.wait_for_peers(step);
      run_pass(x, home_[own].points, lane, w.pass7);
      store_runs<2>(runs_[own], x, lane);
      run_pass(x, runs_[own], lane, w.pass8);
#pragma unroll
      for (int r = 0; r < 4; ++r) x[r] = swapped(shear(x[r], untwist[r].tan));
      if (step + 1 == steps) break;
#pragma unroll
      for (int r = 0; r < 4; ++r) x[r] = to_digits(untwist[r].cos, x[r], base);
    }

#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const double cos = tables.throughput.untwist[first + 256 * r].cos;
      store_accumulator(row, polynomial, first + 256 * r,
                        {to_torus<Convert::kByAddition>(cos, x[r].x),
                         to_torus<Convert::kByAddition>(cos, x[r].y)});
    }
  }

 private:
  // The rest of pass 4, the product, which is swapped for the inverse transform, and pass 5.
  static JAXFHE_DEVICE void finish_and_multiply(Quad& x, Twiddle last,
                                                const double2 (&bundle)[2][4]) {
    radix2(x[0], x[1], last);
    radix2(x[2], x[3], last);
    multiply_by_ggsw(x, bundle);
    radix2(x[0], x[1]);
    radix2(x[2], x[3]);
  }

  SpreadInbox band_[kWarps], home_[kWarps];  // 2 KiB each
  double2 runs_[kWarps][8 * kSpreadWarps];   // for the transposes
};

}  // namespace jaxfhe::cuda
