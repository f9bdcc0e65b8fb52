// The prepared key: constant tables, then the bootstrap key in the Fourier domain.
//
// A real polynomial modulo X^N + 1 is folded to z_j = x_j + i x_{j + N/2} and evaluated at the N/2
// roots of X^(N/2) - i. Frequency k is the root zeta^(1 + 4k), with zeta = exp(i pi / N). The key
// carries the inverse transform's scale, so that products come back in units of 2^-32.
//
// The layout depends on the geometry alone, never on the card or the batch.
#pragma once

#include "job.h"

namespace jaxfhe::cuda {

size_t prepared_key_bytes(const Geometry& geometry);

// Runs on the host. `key` is [ggsws][levels][k + 1][k + 1][N], in TFHE-rs's order.
void prepare_key(const Geometry& geometry, const uint64_t* key, void* prepared);

// ---- General shapes

// Spectra are in bit-reversed order, as an in-place transform leaves them.
struct GeneralKey {
  const double2* roots;     // [2N]: zeta^e
  const double2* twiddles;  // [N/2]: entry 2^s + b splits block b of stage s
  const double2* spectra;   // [ggsws][levels][k + 1][k + 1][N/2]

  JAXFHE_ANYWHERE GeneralKey(const void* key, int polynomial_size)
      : roots(static_cast<const double2*>(key)),
        twiddles(roots + 2 * polynomial_size),
        spectra(twiddles + polynomial_size / 2) {}
};

// ---- The tuned shape: k = 1, N = 2048, one level or two

constexpr int kSize = 2048;         // N
constexpr int kPoints = kSize / 2;  // complex points of one polynomial
constexpr int kGrouping = 4;        // of the multi-bit kernels
constexpr int kSubsets = 1 << kGrouping;

// A twiddle c + i s, kept as c and s / c: multiplying by 1 + i tan takes two FMAs, and the cosine
// rides on the additions of the butterfly.
struct alignas(16) Twiddle {
  double cos, tan;
};
// For w, w^2 and w^3; the last one's cosine is divided by the first one's.
struct Radix4Twiddles {
  Twiddle first, second, third;
};
struct Dft8Twiddles {
  Radix4Twiddles radix4;
  Twiddle radix2[2];
};
// One radix-4 set, then four more.
constexpr int kDft16Twiddles = 15;
struct Dft16Twiddles {
  Twiddle entry[kDft16Twiddles];
};
// One radix-4 set, four more, then eight radix-2 twiddles.
constexpr int kDft32Twiddles = 23;
struct Dft32Twiddles {
  Twiddle entry[kDft32Twiddles];
};

// The twiddles that are the same in every thread. They travel as kernel arguments, because an FMA
// can read those straight from the constant bank.
struct ThroughputConstants {
  Dft32Twiddles forward, inverse;
};
const ThroughputConstants& throughput_constants();
struct TwoLevelConstants {
  Dft32Twiddles forward;
  Dft16Twiddles inverse;
};
const TwoLevelConstants& two_level_constants();
const Dft8Twiddles& first_pass_twiddles();

struct ThroughputTables {
  Twiddle line[kDft32Twiddles][32];  // dft32 at zeta^(1 + 4 line)
  Twiddle untwist[kPoints];          // zeta^j
};

// The tables of two_level_throughput.cu. A column, 2 line_place(line) + half, is for the 16 points
// of evaluation that start from w = zeta^(1 + 4 (line + 32 half)).
struct alignas(128) TwoLevelTables {
  Twiddle halve[64];                  // [column]: w^16
  Twiddle dft16[kDft16Twiddles][64];  // [entry][column]: dft16 at w
  Twiddle join[32];                   // [line]: zeta^(128 line)
  Twiddle untwist[kPoints / 2 + 1];   // [untwist_slot(j)]: zeta^j, up to an eighth of a turn
};
// The order in which a team's threads take the lines of frequencies: a warp then needs just two
// bands of the key, and its lanes miss each other's banks.
JAXFHE_ANYWHERE constexpr int line_place(int line) {
  return (line & 1) + 2 * (line >> 4) + 4 * (line >> 3 & 1) + 8 * (line >> 1 & 3);
}
JAXFHE_ANYWHERE constexpr int place_line(int place) {
  return (place & 1) + 16 * (place >> 1 & 1) + 8 * (place >> 2 & 1) + 2 * (place >> 3);
}
// Points j and j + 16 are read together, so they lie side by side.
JAXFHE_ANYWHERE constexpr int untwist_slot(int j) {
  return (j & ~31) + 2 * (j & 15) + (j >> 4 & 1);
}

// One thread's twiddles in rotate_row.cuh, named for its passes.
struct PassTwiddles {
  Twiddle half2, half3, half5, half6;
  Dft8Twiddles pass2, pass5, pass6;
  Radix4Twiddles pass3;
};

struct TunedTables {
  ThroughputTables throughput;
  TwoLevelTables two_level;
  PassTwiddles passes[256];
  double2 roots[2 * kSize];  // zeta^e
};
static_assert(sizeof(TunedTables) % 128 == 0, "the spectra that follow must start a cache line");

JAXFHE_ANYWHERE const TunedTables& tuned_tables(const void* key) {
  return *static_cast<const TunedTables*>(key);
}
JAXFHE_ANYWHERE const double2* tuned_spectra(const void* key) {
  return reinterpret_cast<const double2*>(&tuned_tables(key) + 1);
}

// Frequency k is stored multiplied by zeta^(k mod 32). That lets the throughput kernel's inverse
// transform reuse its forward table; the other kernels' twiddles absorb it for nothing.
//
// The frequencies fall into 8 bands by k mod 8, one for each warp of rotate_row.cuh. Within a band,
// a lane holds the four frequencies k + 256 quarter.
constexpr int kBands = 8;

JAXFHE_ANYWHERE constexpr int lane_frequency(int band, int lane) {
  return band + 8 * (lane >> 4) + 16 * (lane >> 1 & 7) + 128 * (lane & 1);
}
JAXFHE_ANYWHERE constexpr int frequency_lane(int k) {
  return (k >> 7 & 1) + 2 * (k >> 4 & 7) + 16 * (k >> 3 & 1);
}
// The first of the folded points j + 128 r that a thread of rotate_row.cuh holds at home.
JAXFHE_ANYWHERE constexpr int home_point(int thread) {
  return (thread >> 1 & 63) + 64 * (thread & 1);
}

// Which of a GGSW's polynomials takes input polynomial `in` to output polynomial `out`.
JAXFHE_ANYWHERE constexpr int ggsw_entry(int in, int out) { return out + 2 * (in != out); }

// A classical key is [n][level][band][entry][quarter][lane]. The gaps after each entry and each
// band are for the throughput kernel, whose warps read across them, and would otherwise meet in one
// bank.
constexpr int kClassicalEntryPoints = 128 + 4;
constexpr int kClassicalBandPoints = 4 * kClassicalEntryPoints + 1;
constexpr int kClassicalGgswPoints = kBands * kClassicalBandPoints;
JAXFHE_ANYWHERE constexpr int classical_slot(int band, int lane, int quarter, int entry) {
  return kClassicalBandPoints * band + kClassicalEntryPoints * entry + 32 * quarter + lane;
}

// A multi-bit key has a *fragment* for each step and frequency. That is the frequency of all 16
// GGSWs: a real matrix of 16 subsets by 8 columns (entry, real or imaginary part), in the order in
// which a warp hands it to the tensor cores.
constexpr int kFragmentPoints = 4 * kSubsets;
constexpr int kMultiBitStepPoints = kPoints * kFragmentPoints;
// A step's fragments lie in the order in which multi_bit_throughput.cu reads them: by turn, warp,
// group and quarter, which are bit 0, bits 1 to 3, bits 4 to 7, and the rest of the frequency.
JAXFHE_ANYWHERE constexpr int fragment_start(int k) {
  return kFragmentPoints * (512 * (k & 1) + 64 * (k >> 1 & 7) + 4 * (k >> 4 & 15) + (k >> 8));
}
// Also for that kernel, odd groups have their straight and their crossed entries exchanged.
JAXFHE_ANYWHERE constexpr int fragment_entry(int k, int entry) { return entry ^ (k >> 3 & 2); }
JAXFHE_ANYWHERE constexpr int fragment_double(int subset, int column) {
  return 64 * (subset >> 3) + 2 * (4 * column + (subset & 3)) + (subset >> 2 & 1);
}

}  // namespace jaxfhe::cuda
