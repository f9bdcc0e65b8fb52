// One frequency of the multi-bit bundles of eight rows, on the FP64 tensor cores.
//
// A step's *bundle* is the GGSW sum over subsets of X^degree key[subset]. At frequency k the
// monomial X^d is the number zeta^(d (1 + 4k)). So at one frequency, the bundles of a *tile* of 8
// rows are a real matrix product of exactly the tensor cores' shape:
//
//   (8 rows x real, imaginary) by 16 subsets   times   16 subsets by (4 entries x real, imaginary).
//
// Lane 4 g + t supplies row g's monomials for subsets t, t + 4, t + 8 and t + 12, and receives
// entry t of row g's bundle. At the four frequencies k + 256 quarter, a monomial differs only by
// powers of i.
#pragma once

#include "torus.cuh"

namespace jaxfhe::cuda {

// The degrees of subsets t + 4 i in one step of a one-row job: each one's sum, modulus switched.
JAXFHE_DEVICE void subset_degrees(uint32_t (&degrees)[4], const Job& row, int step, int t) {
  // The group's first mask element belongs to the subset's most significant bit.
  const uint32_t* const mask = row.lwe + kGrouping * step;
  const uint32_t low = (t & 2 ? mask[2] : 0) + (t & 1 ? mask[3] : 0);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    degrees[i] = switch_modulus(low + (i & 2 ? mask[0] : 0) + (i & 1 ? mask[1] : 0));
}

// The quarters are taken in the order 0, 2, 3, 1, since a half turn is cheaper than a quarter turn.
JAXFHE_DEVICE constexpr int quarter_at(int n) { return n / 2 + (n + 1) % 4 / 2 * 2; }

// Flips the sign if the top bit of `flag` is set, sparing the FP64 pipe.
JAXFHE_DEVICE double negated_if(double value, uint32_t flag) {
  return __hiloint2double(__double2hiint(value) ^ (flag & 0x80000000u), __double2loint(value));
}

// What the tensor cores leave in a lane: its entry of the key, times each part of the monomials.
struct EntryParts {
  double2 by_real, by_imaginary;

  JAXFHE_DEVICE double2 entry() const {
    return {by_real.x - by_imaginary.y, by_real.y + by_imaginary.x};
  }
};

// One lane's four monomials at one frequency.
struct Monomials {
  uint32_t degrees[4];  // in the low 12 bits
  double2 values[4];

  // Moves to the nth quarter of quarter_at(), from the one before it if there is one.
  JAXFHE_DEVICE void turn_to(int n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t odd = degrees[i] << 31, two = degrees[i] << 30;
      const double2 old = values[i];
      if (n % 2) {  // times (-1)^degree
        values[i] = {negated_if(old.x, odd), negated_if(old.y, odd)};
      } else if (n == 2) {  // times i^degree
        values[i] = {negated_if(odd ? old.y : old.x, odd ^ two),
                     negated_if(odd ? old.x : old.y, two)};
      }
    }
  }

  // `key` is the lane's share of this frequency's fragment.
  template <bool kHopper>
  JAXFHE_DEVICE EntryParts times(const double (&key)[4]) const {
    EntryParts parts = {};
    if constexpr (kHopper) {
      mma_16x8x16(parts.by_real, parts.by_imaginary, values, key);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma_8x8x4(parts.by_real, values[i].x, key[i]);
        mma_8x8x4(parts.by_imaginary, values[i].y, key[i]);
      }
    }
    return parts;
  }
};

}  // namespace jaxfhe::cuda
