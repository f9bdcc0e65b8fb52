// 32-bit torus elements: the modulus switch, the test polynomial, digits, and conversions.
//
// Conversions come in two forms. The conversion unit runs beside the FP64 pipe but takes 8 cycles a
// warp, which suits a busy scheduler. Adding and subtracting a large constant uses the FP64 pipe
// and finishes sooner, which suits a scheduler with a single warp.
#pragma once

#include "key.h"
#include "ptx.cuh"

namespace jaxfhe::cuda {

enum class Convert { kByUnit, kByAddition };

// Rounds to a multiple of 1 / 2N, for N = 2^size_log.
JAXFHE_DEVICE int switch_modulus(uint32_t word, int size_log = 11) {
  return (word + (1u << (30 - size_log))) >> (31 - size_log);
}

// Coefficient j, which may be any integer, of the test polynomial of a one-row job.
JAXFHE_DEVICE uint32_t test_coefficient(const Job& row, int j, int size) {
  const int shifted = j + (1 << row.box_log >> 1);
  const uint32_t entry = row.tables[(shifted & (size - 1)) >> row.box_log];
  return shifted & size ? -entry : entry;
}

// Folded point j, that is coefficients j and j + N/2, of the first accumulator (0, X^-b L).
JAXFHE_DEVICE uint2 first_accumulator(const Job& row, int polynomial, int j) {
  if (polynomial == 0) return {0, 0};
  const int from = j + switch_modulus(row.lwe[row.geometry.lwe_dimension]);
  return {test_coefficient(row, from, kSize), test_coefficient(row, from + kPoints, kSize)};
}

JAXFHE_DEVICE void store_accumulator(const Job& row, int polynomial, int j, uint2 point) {
  row.accumulators[polynomial * kSize + j] = point.x;
  row.accumulators[polynomial * kSize + j + kPoints] = point.y;
}

// The one-level decomposition: a word rounded to its top base_log bits, signed.
class TopDigit {
 public:
  JAXFHE_DEVICE explicit TopDigit(int base_log)
      : shift_(32 - base_log),
        half_(1u << (31 - base_log)),
        bias_(0x1p52 + (1 << (base_log - 1))) {}

  template <Convert kHow>
  JAXFHE_DEVICE double of(uint32_t word) const {
    if (kHow == Convert::kByUnit) return int(word + half_) >> shift_;
    // The digit, offset to be positive, becomes the low bits of 2^52.
    return __hiloint2double(0x43300000, (word + (half_ + 0x80000000u)) >> shift_) - bias_;
  }

 private:
  int shift_;
  uint32_t half_;
  double bias_;
};

// The two-level decomposition of a folded point: each word is exactly low + 2^16 high, modulo 2^32.
// The real part's digits lie in [-2^15, 2^15) and the imaginary part's in (-2^15, 2^15], so that a
// polynomial's digits have zero mean.
class HalfWords {
 public:
  HalfWords() = default;
  JAXFHE_DEVICE explicit HalfWords(uint2 point)
      : real_(point.x),
        negated_imaginary_(-point.y),
        highs_(upper_halves(real_ + kCarry, negated_imaginary_ + kCarry)) {}

  JAXFHE_DEVICE double2 low() const {
    return {half_to_double<0>(real_), -half_to_double<0>(negated_imaginary_)};
  }
  JAXFHE_DEVICE double2 high() const {
    return {half_to_double<0>(highs_), -half_to_double<1>(highs_)};
  }

 private:
  static constexpr uint32_t kCarry = 0x8000;  // a negative low digit borrows one from the high

  uint32_t real_, negated_imaginary_;
  uint32_t highs_;  // in one register, since they wait there while the low digits are transformed
};

// Adding this rounds a double below 2^51 to an integer, which lands in the low bits of the sum.
constexpr double kRounder = 0x1.8p52;

// kRounder + round(a b) reduced to [-modulus / 2, modulus / 2], where wrap = kRounder * modulus.
// Products reach 2^60, too much for one addition, so the multiples of the modulus come off first.
JAXFHE_DEVICE double round_modulo(double a, double b, double wrap) {
  return fma(a, b, (wrap + kRounder) - fma(a, b, wrap));
}

// The next digits of a multi-bit row, from a folded point that `scale` puts in units of one digit.
JAXFHE_DEVICE double2 to_digits(double scale, double2 point, double base) {
  return {round_modulo(scale, point.x, kRounder * base) - kRounder,
          round_modulo(scale, point.y, kRounder * base) - kRounder};
}

// round(a b) modulo 2^32, for a product below 2^63 (by unit) or 2^83 (by addition).
template <Convert kHow>
JAXFHE_DEVICE uint32_t to_torus(double a, double b) {
  if (kHow == Convert::kByUnit) return uint32_t(__double2ll_rn(a * b));
  return __double2loint(round_modulo(a, b, kRounder * 0x1p32));
}

}  // namespace jaxfhe::cuda
