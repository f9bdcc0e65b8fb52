// Vectors of complex numbers, and the few operations that depend on the instruction set.
//
// Everything that includes this file is compiled once per instruction set, each time into the
// namespace JAXFHE_ISA, so that the linker never confuses one version with another. For the
// same reason, its containers hold only types of that namespace.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __SANITIZE_ADDRESS__  // where unrolled code takes minutes to compile
#define JAXFHE_INLINE inline
#define JAXFHE_UNROLL
#else
#define JAXFHE_INLINE inline __attribute__((always_inline))
#define JAXFHE_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jaxfhe::JAXFHE_ISA {

// Without AVX the compiler splits these four lanes over the registers that the processor has.
#ifdef __AVX512F__
constexpr int kLanes = 8, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kWordLanes = 2 * kLanes;

using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kWordLanes)));
using SignedWords = int32_t __attribute__((vector_size(4 * kWordLanes)));

// Memory access at any alignment.
template <class Vector, class Scalar>
JAXFHE_INLINE Vector load(const Scalar* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class Vector, class Scalar>
JAXFHE_INLINE void store(Scalar* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Starts to bring a line to the level-2 cache. It takes no pointer, as it may run past an array.
JAXFHE_INLINE void request_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

JAXFHE_INLINE Doubles broadcast(double value) { return value - Doubles{}; }

// kLanes complex numbers.
struct alignas(64) Complex {
  Doubles re, im;
};

// Holds a value that will be used twice. GCC would rather read it twice, but these loops are short
// of load slots, not of registers.
template <class Vector>
JAXFHE_INLINE Vector in_register(Vector vector) {
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}
JAXFHE_INLINE Complex fetch(const Complex& from) {
  return {in_register(from.re), in_register(from.im)};
}

// Assigning the whole structure would make GCC copy it through memory, 16 bytes at a time.
JAXFHE_INLINE void assign(Complex& to, const Complex& value) { to.re = value.re, to.im = value.im; }

JAXFHE_INLINE Complex operator+(const Complex& a, const Complex& b) {
  return {a.re + b.re, a.im + b.im};
}
JAXFHE_INLINE Complex operator-(const Complex& a, const Complex& b) {
  return {a.re - b.re, a.im - b.im};
}
JAXFHE_INLINE Complex operator*(const Complex& a, const Complex& b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
// a b + c, in four fused operations.
JAXFHE_INLINE Complex multiply_add(const Complex& a, const Complex& b, const Complex& c) {
  return {c.re + a.re * b.re - a.im * b.im, c.im + a.re * b.im + a.im * b.re};
}
JAXFHE_INLINE Complex times_i(const Complex& a) { return {-a.im, a.re}; }
// Swapping the parts before and after a linear map conjugates its coefficients, at no cost.
JAXFHE_INLINE Complex swapped(const Complex& a) { return {a.im, a.re}; }

// The lanes of `a` are numbered first, then those of `b`.
template <int... kLane, class Vector>
JAXFHE_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Transposes the 2 x 2 matrices whose entries are kBlock adjacent lanes, with rows `a` and `b`.
template <int kBlock, int... kLane>
JAXFHE_INLINE void exchange(Doubles& a, Doubles& b, std::integer_sequence<int, kLane...>) {
  const Doubles upper = shuffle<(kLane & kBlock ? kLanes + kLane - kBlock : kLane)...>(a, b);
  b = shuffle<(kLane & kBlock ? kLanes + kLane : kLane + kBlock)...>(a, b);
  a = upper;
}

template <int kBlock = 1>
JAXFHE_INLINE void transpose(Complex (&rows)[kLanes]) {
  JAXFHE_UNROLL
  for (int row = 0; row < kLanes; row++) {
    if (row & kBlock) continue;
    constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
    exchange<kBlock>(rows[row].re, rows[row + kBlock].re, kAll);
    exchange<kBlock>(rows[row].im, rows[row + kBlock].im, kAll);
  }
  if constexpr (2 * kBlock < kLanes) transpose<2 * kBlock>(rows);
}

// Converts kLanes integers.
JAXFHE_INLINE Doubles to_doubles(const int32_t* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtepi32_pd(0xff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_pd(load<__m128i>(from));
#else
  return Doubles{double(from[0]), double(from[1]), double(from[2]), double(from[3])};
#endif
}

// Where low_words() puts a lane of its first (0) or second (1) vector. AVX2 is quickest when
// nothing crosses the middle of a register, which interleaves the two in pairs.
constexpr int word_lane(int vector, int lane) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return 4 * (lane / 2) + 2 * vector + lane % 2;
#else
  return kLanes * vector + lane;
#endif
}

// The low halves of the lanes of `a` and `b`.
template <int... kLane>
JAXFHE_INLINE Words low_words(Doubles a, Doubles b, std::integer_sequence<int, kLane...>) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_shuffle_ps(__m256(a), __m256(b), _MM_SHUFFLE(2, 0, 2, 0)));
#else
  return shuffle<(2 * kLane)...>(Words(a), Words(b));
#endif
}

// Rounds two vectors modulo 1 to multiples of 2^-32, for values below 2^51. A conversion to an
// integer would saturate where the torus must wrap; adding constants drops the bits at either end.
JAXFHE_INLINE Words to_torus(Doubles a, Doubles b) {
  const auto in_low_word = [](Doubles x) {
    constexpr double kLastBitIsOne = 0x1.8p52, kLastBitIsTorusBit = 0x1.8p20;
    return x + ((kLastBitIsOne + kLastBitIsTorusBit) - (x + kLastBitIsOne));
  };
  return low_words(in_low_word(a), in_low_word(b), std::make_integer_sequence<int, kWordLanes>());
}

}  // namespace jaxfhe::JAXFHE_ISA
