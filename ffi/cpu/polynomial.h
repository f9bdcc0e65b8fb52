// Polynomials over the 32-bit torus: test polynomials, rotation and gadget decomposition.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// Rounds a torus element to an integer modulo 2 N.
inline int64_t switch_modulus(uint32_t value, int64_t size) {
  const int dropped = 31 - __builtin_ctzll(size);
  return (value + (1u << (dropped - 1))) >> dropped;
}

// Writes X^-shift times the test polynomial, in which each box is centred on its table entry.
inline void spread_table(const uint32_t* table, int64_t table_size, int64_t shift, int64_t size,
                         uint32_t* polynomial) {
  const int64_t box = size / table_size;
  const int box_log = __builtin_ctzll(box);
  for (int64_t j = 0; j < size; j++) {
    const int64_t entry = (j + shift + box / 2) >> box_log;
    const uint32_t value = table[entry & (table_size - 1)];
    polynomial[j] = entry & table_size ? -value : value;
  }
}

// One level of the signed decomposition, with digits in [-B / 2, B / 2]. It needs no other level's
// digit, since their carries and the rounding are one constant to add.
class Digit {
 public:
  // `index` counts from the least significant level, as keys do.
  Digit(const Geometry& geometry, int64_t index) : right_(32 - geometry.base_log) {
    const int64_t level = geometry.levels - index, above = (level - 1) * geometry.base_log;
    // A level that lies wholly below the 32 bits is zero.
    factor_ = above < 32 ? 1u << above : 0;
    for (int64_t lower = level; lower <= geometry.levels; lower++) {
      if (lower * geometry.base_log < 32) offset_ += 1u << (31 - lower * geometry.base_log);
    }
    // When few bits are dropped, ties are common, and the secret key would add up their bias over
    // a whole polynomial. So they round up and down in turn.
    if (geometry.levels * geometry.base_log < 32) {
      for (int lane = 1; lane < kWordLanes; lane += 2) offset_[lane] -= 1;
    }
    // When none are dropped, it is the digit B / 2 that takes each sign in turn: every other lane
    // takes one from each digit beforehand, and gives it back afterwards.
    if (geometry.levels * geometry.base_log == 32) {
      for (int lane = 1; lane < kWordLanes; lane += 2) {
        for (int64_t lower = 0; lower <= index; lower++)
          offset_[lane] -= 1u << lower * geometry.base_log;
        taken_[lane] = 1;
      }
    }
  }

  // Calls work(digit), where digit(words) gives this level's digits. The top level of most
  // decompositions needs half of the operations, and so gets loops of its own.
  template <class Work>
  JAXFHE_INLINE void apply(const Work& work) const {
    if (factor_ == 1 && taken_[1] == 0) {
      return work([*this](Words values) { return SignedWords(values + offset_) >> right_; });
    }
    work([*this](Words values) {
      return SignedWords(Words(SignedWords((values + offset_) * factor_) >> right_) + taken_);
    });
  }

 private:
  Words offset_{}, taken_{};
  uint32_t factor_;
  int right_;
};

template <class Digits>
void decompose(const uint32_t* polynomial, int64_t size, Digits digit, int32_t* digits) {
  for (int64_t j = 0; j < size; j += kWordLanes) {
    store(digits + j, digit(load<Words>(polynomial + j)));
  }
}

// The same for (X^power - 1) polynomial. It first continues the polynomial for one vector past its
// end, where the caller leaves room, so that no load has to wrap around.
template <class Digits>
void decompose_difference(uint32_t* polynomial, int64_t size, int64_t power, Digits digit,
                          int32_t* digits) {
  store(polynomial + size, -load<Words>(polynomial));
  int64_t j = 0;
  while (j < size) {
    const int64_t source = (j - power) & (2 * size - 1), wrapped = source & (size - 1);
    const int64_t shift = wrapped - j, end = shift > 0 ? size - shift : size;
    const auto decompose_run = [&](auto sign) {
      for (; j < end; j += kWordLanes) {
        const Words rotated = sign(load<Words>(polynomial + j + shift));
        store(digits + j, digit(rotated - load<Words>(polynomial + j)));
      }
    };
    if (source < size) {
      decompose_run([](Words x) { return x; });
    } else {
      decompose_run([](Words x) { return -x; });
    }
  }
}

}  // namespace jaxfhe::JAXFHE_ISA
