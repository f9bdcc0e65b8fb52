// The keyswitch's int8 matrix product, which reads the key once and where it lies.
//
// Processors multiply unsigned bytes by signed ones, and add the products in pairs to 16 bits. So
// each limb is raised by kLimbBias, and that many times a row's digits is taken off at the end.
// Digits are small, so several such pairs can be added up before they must be widened.
#pragma once

#include <algorithm>

#include "kernel.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
constexpr int kByteLanes = sizeof(Bytes), kLimbBias = 128;

// The products of unsigned `a` and signed `b`, added in pairs.
JAXFHE_INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  using Halves = uint16_t __attribute__((vector_size(sizeof(Words))));
  return Shorts(Halves(a) & 0xff) * (Shorts(Halves(b) << 8) >> 8) +
         Shorts(Halves(a) >> 8) * (Shorts(b) >> 8);
#endif
}

JAXFHE_INLINE Words add_pairs(Shorts a) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(1)));
#else
  return Words((SignedWords(Words(a) << 16) >> 16) + (SignedWords(a) >> 16));
#endif
}

// A block of the result, summed in registers. The first rows to read some limbs are bound by
// memory, so they fetch the next block's meanwhile, in the order of their addresses.
template <int kRows, int kColumns, bool kFirst>
void product_block(const LimbProduct& job, int64_t row, int64_t column) {
  constexpr int kEntries = kRows * kColumns;
  const int64_t depth = job.depth, vectorised = depth - depth % kByteLanes;
  const int8_t *digits = job.digits + row * depth, *limbs = job.limbs + column * depth;
  const uintptr_t next_block = reinterpret_cast<uintptr_t>(limbs + kColumns * depth);
  // So many digits cannot overflow a lane of 16 bits.
  const int64_t run = INT16_MAX / (2 * UINT8_MAX * job.largest_digit) * kByteLanes;
  Words sums[kEntries] = {};
  for (int64_t i = 0; i < vectorised;) {
    Shorts narrow_sums[kEntries] = {};
    for (const int64_t end = std::min(i + run, vectorised); i < end; i += kByteLanes) {
      Bytes raised[kColumns];
      JAXFHE_UNROLL
      for (int c = 0; c < kColumns; c++) {
        raised[c] = load<Bytes>(limbs + c * depth + i) + uint8_t{kLimbBias};
        if (kFirst) request_line(next_block + kColumns * i + c * kByteLanes);
      }
      JAXFHE_UNROLL
      for (int r = 0; r < kRows; r++) {
        const Bytes digit = in_register(load<Bytes>(digits + r * depth + i));
        JAXFHE_UNROLL
        for (int c = 0; c < kColumns; c++)
          narrow_sums[r * kColumns + c] += multiply_pairs(raised[c], digit);
      }
    }
    JAXFHE_UNROLL
    for (int entry = 0; entry < kEntries; entry++) sums[entry] += add_pairs(narrow_sums[entry]);
  }
  JAXFHE_UNROLL
  for (int entry = 0; entry < kEntries; entry++) {
    const int r = entry / kColumns, c = entry % kColumns;
    uint32_t lanes[kWordLanes], sum = -kLimbBias * job.digit_sums[row + r];
    store(lanes, sums[entry]);
    for (uint32_t lane : lanes) sum += lane;
    for (int64_t i = vectorised; i < depth; i++) {
      sum += digits[r * depth + i] * (limbs[c * depth + i] + kLimbBias);
    }
    job.products[(row + r) * job.columns + column + c] = static_cast<int32_t>(sum);
  }
}

template <int kRows, int kColumns, bool kFirst>
void product_rows(const LimbProduct& job, int64_t row, Range columns) {
  int64_t column = columns.begin;
  for (; column + kColumns <= columns.end; column += kColumns) {
    product_block<kRows, kColumns, kFirst>(job, row, column);
  }
  for (; column < columns.end; column++) product_block<kRows, 1, kFirst>(job, row, column);
}

// The limbs of `columns` should fit in the level-2 cache, since every row passes over them.
inline void limb_product(const LimbProduct& job, Range columns) {
  int64_t row = 0;
  if (job.rows >= 4) {
    product_rows<4, 2, true>(job, 0, columns);
    row = 4;
  } else if (job.rows >= 1) {
    product_rows<1, 1, true>(job, 0, columns);
    row = 1;
  }
  for (; row + 4 <= job.rows; row += 4) product_rows<4, 2, false>(job, row, columns);
  for (; row < job.rows; row++) product_rows<1, 4, false>(job, row, columns);
}

}  // namespace jaxfhe::JAXFHE_ISA
