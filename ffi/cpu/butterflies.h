// The small transforms, of radix R = 2, 4 or 8, that the passes of fft.h are made of.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// x[c] <- the sum of x[j] exp(2 pi i j c / R).
JAXFHE_INLINE void dft(Complex (&x)[2]) {
  const Complex difference = x[0] - x[1];
  x[0] = x[0] + x[1], x[1] = difference;
}
JAXFHE_INLINE void dft(Complex (&x)[4]) {
  const Complex a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = times_i(x[1] - x[3]);
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
}
JAXFHE_INLINE void dft(Complex (&x)[8]) {
  Complex even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
  dft(even), dft(odd);
  JAXFHE_UNROLL
  for (int c = 0; c < 4; c++) {
    constexpr double kSqrtHalf = 0.70710678118654752440;
    Complex term = c & 2 ? times_i(odd[c]) : odd[c];
    if (c & 1) term = {(term.re - term.im) * kSqrtHalf, (term.re + term.im) * kSqrtHalf};
    x[c] = even[c] + term, x[c + 4] = even[c] - term;
  }
}

// Evaluates the polynomial x at w exp(2 pi i c / R), given twiddles[j - 1] = w^j.
template <int R>
JAXFHE_INLINE void evaluate(Complex (&x)[R], const Complex* twiddles) {
  JAXFHE_UNROLL
  for (int j = 1; j < R; j++) x[j] = x[j] * fetch(twiddles[j - 1]);
  dft(x);
}

// R times the inverse of dft().
template <int R>
JAXFHE_INLINE void inverse_dft(Complex (&x)[R]) {
  JAXFHE_UNROLL
  for (int c = 0; c < R; c++) x[c] = swapped(x[c]);
  dft(x);
  JAXFHE_UNROLL
  for (int j = 0; j < R; j++) x[j] = swapped(x[j]);
}

// Takes from coefficient `j` the twiddle that evaluate() gave it.
JAXFHE_INLINE Complex untwist(const Complex& x, int j, const Complex* twiddles) {
  return j == 0 ? x : swapped(swapped(x) * fetch(twiddles[j - 1]));
}

// One butterfly of the pass that splits a residue of R stride points into R of `stride` points, in
// bit-reversed order. It works on at[j stride].
template <int R>
JAXFHE_INLINE void split(Complex* __restrict at, int64_t stride,
                         const Complex* __restrict twiddles) {
  Complex x[R];
  JAXFHE_UNROLL
  for (int j = 0; j < R; j++) x[j] = fetch(at[j * stride]);
  evaluate(x, twiddles);
  JAXFHE_UNROLL
  for (int c = 0; c < R; c++) assign(at[reverse_bits(c, R) * stride], x[c]);
}

// R times the inverse of split().
template <int R>
JAXFHE_INLINE void merge(Complex* __restrict at, int64_t stride,
                         const Complex* __restrict twiddles) {
  Complex x[R];
  JAXFHE_UNROLL
  for (int c = 0; c < R; c++) x[c] = fetch(at[reverse_bits(c, R) * stride]);
  inverse_dft(x);
  JAXFHE_UNROLL
  for (int j = 0; j < R; j++) assign(at[j * stride], untwist(x[j], j, twiddles));
}

}  // namespace jaxfhe::JAXFHE_ISA
