// One row's blind rotation in the least time: eight warps, on one multiprocessor or a cluster.
//
// A thread holds 8 complex points, with its twiddles in registers. Each warp has two roles. At
// *home* it owns a quarter of one accumulator polynomial. In its *band* it owns the frequencies
// k = warp (mod 8) of both polynomials, so the product with the GGSW needs no other thread.
//
//   pass  role  transforms bits     the lanes then hold (lowest bit first)   and the registers
//   1     home  9..7 of j           j6, j0..j3 (j4, j5 by warp)              k0..k2
//         ----  to the bands: every warp sends 32 points to every warp
//   2     band  6, then 5..3 of j   k3, j0..j2, polynomial                   k4..k6
//   3     band  2, then 1..0 of j   k7, k4..k6, k3                           k8, k9, polynomial
//         ----  the product
//   4     band  9..8 of k           the same                                 j0, j1, polynomial
//   5     band  7, then 6..4 of k   j2, j0, j1, k3, polynomial               j3..j5
//         ----  home again
//   6     home  3, then 2..0 of k   j6, j0..j3 (j4, j5 by warp)              j7..j9
//
// The single bit of passes 2, 3, 5 and 6 is transformed while loading: two adjacent lanes read the
// same pair, which is a broadcast, and keep one output each.
//
// With two levels, passes 1 to 3 run once for each, and the product adds them up.
#pragma once

#include <type_traits>

#include "accumulator.cuh"
#include "butterflies.cuh"
#include "exchange.cuh"
#include "torus.cuh"

namespace jaxfhe::cuda {

constexpr int kRowThreads = 32 * kBands;

// The shared memory of one of the kSms blocks that rotate a row.
template <int kSms, int kLevels = 1>
struct RowShared {
  static constexpr int kWarps = kBands / kSms, kThreads = 32 * kWarps;
  using Accumulator =
      std::conditional_t<kSms == 8, SpreadAccumulator, WholeAccumulator<kSms == 1 ? 2 : 1>>;
  static_assert(kSms == 1 || kSms == 2 || kSms == 8);

  Inboxes<kSms, kLevels> inboxes;                // 4 or 5 KiB each
  typename Accumulator::Shared accumulator;      // 2 KiB a warp or more; for classical rows
  Twiddle untwist[kSms > 1 ? 8 * kThreads : 1];  // [register][thread]

  // The caller then synchronises all of the row's blocks.
  JAXFHE_DEVICE void initialize() {
    accumulator.initialize();
    if constexpr (kSms > 1) {
      if (threadIdx.x < kWarps) {
        for (BandInbox* band : inboxes.band) band[threadIdx.x].arrival.initialize();
        inboxes.home[threadIdx.x].arrival.initialize();
      }
    }
  }
};

// Pass 2 loads from the band's inbox.
JAXFHE_DEVICE void load_band(double2 (&x)[8], const double2* inbox, int lane,
                             const PassTwiddles& w) {
  const int polynomial = lane >> 4, middle = lane >> 1 & 7;
  const double2* const low = inbox + 128 * polynomial + band_inbox_slot(2 * middle);
  const double2* const high = inbox + 128 * polynomial + band_inbox_slot(2 * middle + 1);
#pragma unroll
  for (int r = 0; r < 8; ++r) x[r] = half_butterfly(low[16 * r], high[16 * r], w.half2);
}

// The rest of pass 2, and the transpose within the warp from which pass 3 loads.
JAXFHE_DEVICE void transpose_band(double2 (&x)[8], double2* buffer, int lane,
                                  const PassTwiddles& w) {
  constexpr int kHalf = 76, kWhole = 2 * kHalf;  // 64 and 128 points, padded
  const int polynomial = lane >> 4, middle = lane >> 1 & 7;
  dft8(x, w.pass2);

  __syncwarp();
#pragma unroll
  for (int r = 0; r < 8; ++r)
    buffer[kWhole * polynomial + kHalf * (lane & 1) + 9 * r + middle] = x[r];
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const double2* const pair =
        buffer + kWhole * (r / 4) + kHalf * (lane >> 4) + 9 * middle + r % 4;
    x[r] = half_butterfly(pair[0], pair[4], w.half3);
  }
}

// The rest of pass 3, which leaves x[4 polynomial + quarter].
JAXFHE_DEVICE void finish_forward(double2 (&x)[8], const PassTwiddles& w) {
  radix4(x[0], x[1], x[2], x[3], w.pass3);
  radix4(x[4], x[5], x[6], x[7], w.pass3);
}

// A thread's share of one GGSW: [quarter][entry].
using GgswShare = double2[4][4];

// `bands` starts at the block's first band.
template <class Source>
JAXFHE_DEVICE void read_share(GgswShare& share, const double2* bands) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
    for (int entry = 0; entry < 4; ++entry) {
      share[quarter][entry] =
          bands[Source::slot(threadIdx.x / 32, threadIdx.x % 32, quarter, entry)];
    }
  }
}

// x = x * GGSW + the other level's product, both swapped.
JAXFHE_DEVICE void multiply_by_ggsw(double2 (&x)[8], const GgswShare& ggsw,
                                    const double2 (&other)[8]) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const double2 mask = x[quarter], body = x[4 + quarter];
#pragma unroll
    for (int out = 0; out < 2; ++out) {
      const double2 sum =
          multiply_add(mask, ggsw[quarter][ggsw_entry(0, out)], swapped(other[4 * out + quarter]));
      x[4 * out + quarter] = swapped(multiply_add(body, ggsw[quarter][ggsw_entry(1, out)], sum));
    }
  }
}

// Passes 1 to 3 and the product, for two levels. The levels alternate, so that one's points travel
// while the other's are computed. Returns an inbox that the warp has finished with.
template <int kSms, class Source, class Feed>
JAXFHE_DEVICE double2* two_level_product(double2 (&high)[8], const HalfWords (&digits)[8], int step,
                                         const Exchange<kSms>& exchange, Feed& feed,
                                         const Dft8Twiddles& pass1, const PassTwiddles& w) {
  const int lane = threadIdx.x % 32;
  double2 low[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) low[r] = digits[r].low();
  dft8(low, pass1);
  exchange.send_to_bands(low, 0);
#pragma unroll
  for (int r = 0; r < 8; ++r) high[r] = digits[r].high();
  dft8(high, pass1);
  // Points for other blocks leave at once. One block's stores overlap the low digits' pass 2.
  if (kSms > 1) exchange.send_to_bands(high, 1);

  const double2* const low_source = feed.await(2 * step);
  load_band(low, exchange.receive_band(step, 0), lane, w);
  if (kSms == 1) exchange.send_to_bands(high, 1);
  double2* const buffer = exchange.receive_band(step, 1);
  const double2* const high_source = feed.await(2 * step + 1);
  load_band(high, buffer, lane, w);
  transpose_band(low, buffer, lane, w);
  transpose_band(high, buffer, lane, w);

  GgswShare ggsw;
  finish_forward(low, w);
  read_share<Source>(ggsw, low_source);
  multiply_by_ggsw(low, ggsw);
  finish_forward(high, w);
  read_share<Source>(ggsw, high_source);
  multiply_by_ggsw(high, ggsw, low);
  __syncwarp();
  feed.release(2 * step);
  return buffer;
}

// Passes 4 and 5.
JAXFHE_DEVICE void start_inverse(double2 (&x)[8], double2* buffer, int lane,
                                 const PassTwiddles& w) {
  constexpr int kHalf = 20, kWhole = 37;  // 16 and 32 points, padded
  radix4(x[0], x[1], x[2], x[3]);
  radix4(x[4], x[5], x[6], x[7]);

  __syncwarp();
#pragma unroll
  for (int r = 0; r < 8; ++r) buffer[kWhole * r + kHalf * (lane >> 4) + (lane & 15)] = x[r];
  __syncwarp();
  const double2* const pairs =
      buffer + kWhole * (4 * (lane >> 4) + (lane >> 1 & 3)) + kHalf * (lane >> 3 & 1);
#pragma unroll
  for (int r = 0; r < 8; ++r) x[r] = half_butterfly(pairs[2 * r], pairs[2 * r + 1], w.half5);
  dft8(x, w.pass5);
}

// Pass 6, from the home inbox: [band][j3][k3][j2, j0, j1].
JAXFHE_DEVICE void finish_inverse(double2 (&x)[8], const double2* inbox, int lane,
                                  const PassTwiddles& w) {
  const double2* const pairs = inbox + (lane & 16) + (lane & 6) + (lane >> 3 & 1);
#pragma unroll
  for (int r = 0; r < 8; ++r) x[r] = half_butterfly(pairs[32 * r], pairs[32 * r + 8], w.half6);
  dft8(x, w.pass6);
}

template <bool kMultiBit>
JAXFHE_DEVICE int step_count(const Job& job) {
  return job.geometry.lwe_dimension / (kMultiBit ? kGrouping : 1);
}

// Rotates the one row of `row`. Called by the first kThreads threads of each of its kSms blocks.
// `feed` supplies this warp's band of each step's GGSW: see feeds.cuh.
//
// A classical step takes GGSW x (acc - X^a acc) from the accumulator. A multi-bit step replaces it
// by bundle x acc, so only its digits are kept, and they never leave the FP64 registers.
template <int kSms, bool kMultiBit, class Source, int kLevels, class Feed>
JAXFHE_DEVICE void rotate_row(const Job& row, Dft8Twiddles pass1, RowShared<kSms, kLevels>& shared,
                              Feed& feed) {
  static_assert(kLevels == 1 || (kLevels == 2 && !kMultiBit));
  constexpr int kThreads = RowShared<kSms>::kThreads;
  // A cluster has idle time while its points travel. It spends that on loading the GGSW, and makes
  // room for it by reloading the untwist and the accumulator in the other wait.
  constexpr bool kLoadWhileWaiting = kSms > 1;
  constexpr Convert kHow = kSms > 1 ? Convert::kByAddition : Convert::kByUnit;

  const int thread = blockIdx.x % kSms * kThreads + threadIdx.x, lane = thread % 32;
  const int polynomial = thread / 128, first = home_point(thread);
  const int steps = step_count<kMultiBit>(row);
  const Exchange<kSms> exchange(shared.inboxes.band[0], shared.inboxes.home, thread);
  typename RowShared<kSms, kLevels>::Accumulator accumulator(shared.accumulator, thread);

  const TunedTables& tables = tuned_tables(row.key);
  const PassTwiddles w = tables.passes[thread];
  if (kSms == 2 && polynomial == 1) {  // trades outputs r and r ^ 4, as send_to_bands() expects
    for (Twiddle& last : pass1.radix2) last.cos = -last.cos;
  }
  const TopDigit digit(row.geometry.base_log);
  // Multi-bit steps come out in units of one digit, classical ones in units of 2^-32.
  const double base = 1 << row.geometry.base_log, unit = kMultiBit ? base * 0x1p-32 : 1;

  uint2 own[8];
  double2 x[8];
  Twiddle untwist[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    own[r] = first_accumulator(row, polynomial, first + 128 * r);
    x[r] = {digit.of<Convert::kByUnit>(own[r].x), digit.of<Convert::kByUnit>(own[r].y)};
    untwist[r] = tables.throughput.untwist[first + 128 * r];
    untwist[r].cos *= unit;
    if (kLoadWhileWaiting) shared.untwist[r * kThreads + threadIdx.x] = untwist[r];
  }

  if constexpr (!kMultiBit) {
    accumulator.plan(row.lwe[0]);
#pragma unroll
    for (int r = 0; r < 8; ++r) accumulator.store(r, own[r]);
  }
#pragma unroll 1
  for (int step = 0;; ++step) {
    double2* buffer;
    uint32_t next_mask = 0;
    if constexpr (kLevels == 2) {
      if constexpr (Inboxes<kSms, kLevels>::kOverlap) {
        barrier_sync(1, kThreads);  // which also does the work of accumulator.await()
      } else {
        accumulator.await(step);
      }
      HalfWords digits[8];
#pragma unroll
      for (int r = 0; r < 8; ++r) digits[r] = HalfWords(accumulator.difference(r, own[r]));
      next_mask = row.lwe[step + 1];
      buffer = two_level_product<kSms, Source>(x, digits, step, exchange, feed, pass1, w);
    } else {
      if constexpr (!kMultiBit) {
        accumulator.await(step);
#pragma unroll
        for (int r = 0; r < 8; ++r) {
          const uint2 difference = accumulator.difference(r, own[r]);
          // Half of the conversions go to each unit.
          x[r] = {digit.of<Convert::kByUnit>(difference.x),
                  digit.of<Convert::kByAddition>(difference.y)};
        }
      }
      dft8(x, pass1);
      exchange.send_to_bands(x);

      GgswShare ggsw;
      if (!kMultiBit) next_mask = row.lwe[step + 1];
      const double2* const source = feed.await(step);
      if (kLoadWhileWaiting) read_share<Source>(ggsw, source);
      buffer = exchange.receive_band(step);
      load_band(x, buffer, lane, w);
      transpose_band(x, buffer, lane, w);
      finish_forward(x, w);
      if (!kLoadWhileWaiting) read_share<Source>(ggsw, source);
      multiply_by_ggsw(x, ggsw);
    }
    start_inverse(x, buffer, lane, w);
    exchange.send_to_homes(x);

    feed.release(kLevels * step + kLevels - 1);
    if constexpr (!kMultiBit) accumulator.plan(next_mask);
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      if (kLoadWhileWaiting) untwist[r] = shared.untwist[r * kThreads + threadIdx.x];
      if (!kMultiBit && (kLoadWhileWaiting || kLevels == 2)) own[r] = accumulator.reload(r);
    }
    const double2* const inbox = exchange.receive_home(step);
    finish_inverse(x, inbox, lane, w);
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      x[r] = swapped(shear(x[r], untwist[r].tan));
      if (!kMultiBit) {
        own[r].x -= to_torus<kHow>(untwist[r].cos, x[r].x);
        own[r].y -= to_torus<kHow>(untwist[r].cos, x[r].y);
        accumulator.store(r, own[r]);
      }
    }
    if (step + 1 == steps) break;
    if constexpr (kMultiBit) {
#pragma unroll
      for (int r = 0; r < 8; ++r) x[r] = to_digits(untwist[r].cos, x[r], base);
    }
  }
  if constexpr (!kMultiBit)
    accumulator.await(steps);  // nothing may still be on its way at the exit

#pragma unroll
  for (int r = 0; r < 8; ++r) {
    if constexpr (kMultiBit) {
      const double cos = tables.throughput.untwist[first + 128 * r].cos;
      own[r] = {to_torus<Convert::kByAddition>(cos, x[r].x),
                to_torus<Convert::kByAddition>(cos, x[r].y)};
    }
    store_accumulator(row, polynomial, first + 128 * r, own[r]);
  }
}

}  // namespace jaxfhe::cuda
