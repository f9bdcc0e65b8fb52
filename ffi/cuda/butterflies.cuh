// Complex arithmetic, and small transforms on values held in registers.
//
// Each transform evaluates its inputs, read as a polynomial, at a first point w times the roots of
// unity. The negacyclic twist therefore hides in the twiddles, and nothing is ever bit-reversed.
#pragma once

#include "key.h"

namespace jaxfhe::cuda {

JAXFHE_DEVICE double2 operator+(double2 a, double2 b) { return {a.x + b.x, a.y + b.y}; }
JAXFHE_DEVICE double2 operator-(double2 a, double2 b) { return {a.x - b.x, a.y - b.y}; }
JAXFHE_DEVICE double2 operator*(double2 a, double2 b) {
  return {fma(-a.y, b.y, a.x * b.x), fma(a.y, b.x, a.x * b.y)};
}
// a b + c
JAXFHE_DEVICE double2 multiply_add(double2 a, double2 b, double2 c) {
  return {fma(-a.y, b.y, fma(a.x, b.x, c.x)), fma(a.y, b.x, fma(a.x, b.y, c.y))};
}
JAXFHE_DEVICE double2 multiply_add(double a, double2 b, double2 c) {
  return {fma(a, b.x, c.x), fma(a, b.y, c.y)};
}
JAXFHE_DEVICE double2 times_i(double2 a) { return {-a.y, a.x}; }
JAXFHE_DEVICE double2 conjugate(double2 a) { return {a.x, -a.y}; }
// Swapping the parts before and after a transform conjugates its twiddles, which inverts it.
JAXFHE_DEVICE double2 swapped(double2 a) { return {a.y, a.x}; }
// a (1 + i tan)
JAXFHE_DEVICE double2 shear(double2 a, double tan) {
  return {fma(-tan, a.y, a.x), fma(tan, a.x, a.y)};
}

// x = x * GGSW at kCount frequencies, swapped for the inverse transform. The mask's points come
// first, and then the body's.
template <int kCount>
JAXFHE_DEVICE void multiply_by_ggsw(double2 (&x)[2 * kCount], const double2 (&ggsw)[kCount][4]) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const double2 mask = x[k], body = x[kCount + k];
#pragma unroll
    for (int out = 0; out < 2; ++out) {
      x[kCount * out + k] = swapped(
          multiply_add(body, ggsw[k][ggsw_entry(1, out)], mask * ggsw[k][ggsw_entry(0, out)]));
    }
  }
}

// a + w b: 4 FMAs.
JAXFHE_DEVICE double2 half_butterfly(double2 a, double2 b, Twiddle w) {
  return multiply_add(w.cos, shear(b, w.tan), a);
}

// (a, b) <- (a + b, a - b)
JAXFHE_DEVICE void radix2(double2& a, double2& b) {
  const double2 old = b;
  b = a - old;
  a = a + old;
}

// (a, b) <- (a + w b, a - w b): 6 FMAs.
JAXFHE_DEVICE void radix2(double2& a, double2& b, Twiddle w) {
  const double2 sheared = shear(b, w.tan);
  b = multiply_add(-w.cos, sheared, a);
  a = multiply_add(w.cos, sheared, a);
}

// Evaluates a + b X + c X^2 + d X^3 at 1, i, -1, -i: 16 additions.
JAXFHE_DEVICE void radix4(double2& a, double2& b, double2& c, double2& d) {
  const double2 even = a + c, odd = a - c, sum = b + d, turned = times_i(b - d);
  a = even + sum, c = even - sum;
  b = odd + turned, d = odd - turned;
}

// The same at w, iw, -w, -iw: 22 FMAs, or 20 if w^2 is known to be i.
template <bool kSquareIsI = false>
JAXFHE_DEVICE void radix4(double2& a, double2& b, double2& c, double2& d, const Radix4Twiddles& w) {
  if (kSquareIsI) {
    c = times_i(c);
    radix2(a, c);
  } else {
    radix2(a, c, w.second);
  }
  b = shear(b, w.first.tan);
  radix2(b, d, w.third);
  const double2 even = a, odd = c, sum = b, turned = times_i(d);
  a = multiply_add(w.first.cos, sum, even), c = multiply_add(-w.first.cos, sum, even);
  b = multiply_add(w.first.cos, turned, odd), d = multiply_add(-w.first.cos, turned, odd);
}

// Evaluates sum_j x[j] X^j at w exp(2 pi i k / 8), leaving output k in x[k]: 68 FMAs.
JAXFHE_DEVICE void dft8(double2 (&x)[8], const Dft8Twiddles& w) {
  radix4(x[0], x[2], x[4], x[6], w.radix4);
  radix4(x[1], x[3], x[5], x[7], w.radix4);
  double2 y[8];
#pragma unroll
  for (int k = 0; k < 4; ++k) {  // twiddle k + 2 is i times twiddle k
    y[k] = x[2 * k];
    y[k + 4] = k < 2 ? x[2 * k + 1] : times_i(x[2 * k + 1]);
    radix2(y[k], y[k + 4], w.radix2[k % 2]);
  }
#pragma unroll
  for (int k = 0; k < 8; ++k) x[k] = y[k];
}

// Where dft16 leaves output k; and also the order in which it first needs its inputs, and finishes
// its outputs.
JAXFHE_DEVICE constexpr int dft16_slot(int k) { return 4 * (k & 3) + (k >> 2); }

// The first stage of dft16, which leaves four blocks of four slots.
template <int kCount, bool kAtOne = false, class Table>
JAXFHE_DEVICE void dft16_outer(double2 (*polynomials)[16], Table twiddle) {
  const Radix4Twiddles outer{twiddle(0), twiddle(1), twiddle(2)};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      double2* const x = polynomials[p];
      if (kAtOne) {
        radix4(x[j], x[j + 4], x[j + 8], x[j + 12]);
      } else {
        radix4(x[j], x[j + 4], x[j + 8], x[j + 12], outer);
      }
    }
  }
}

// The second stage, for one of the blocks.
template <int kCount, bool kAtOne = false, class Table>
JAXFHE_DEVICE void dft16_inner(double2 (*polynomials)[16], int block, Table twiddle) {
  const Radix4Twiddles inner{twiddle(3 + 3 * block), twiddle(4 + 3 * block),
                             twiddle(5 + 3 * block)};
#pragma unroll
  for (int p = 0; p < kCount; ++p) {
    double2* const x = polynomials[p] + 4 * block;
    if (kAtOne && block == 0) {
      radix4(x[0], x[1], x[2], x[3]);
    } else if (kAtOne && block == 2) {
      radix4<true>(x[0], x[1], x[2], x[3], inner);
    } else {
      radix4(x[0], x[1], x[2], x[3], inner);
    }
  }
}

// Evaluates each of kCount polynomials of 16 terms at w exp(2 pi i k / 16), as 4 x 4. `twiddle(e)`
// gives entry e of w's Dft16Twiddles. 176 FP64 instructions each, or 144 if w is known to be 1.
template <int kCount, bool kAtOne = false, class Table>
JAXFHE_DEVICE void dft16(double2 (*polynomials)[16], Table twiddle) {
  dft16_outer<kCount, kAtOne>(polynomials, twiddle);
#pragma unroll
  for (int block = 0; block < 4; ++block) dft16_inner<kCount, kAtOne>(polynomials, block, twiddle);
}

// Where dft32 leaves output k. Every index is known when compiling, so the disorder is free.
JAXFHE_DEVICE constexpr int dft32_slot(int k) { return 8 * (k & 3) + 2 * (k >> 2 & 3) + (k >> 4); }
// The orders in which dft32 first needs its inputs, and finishes its outputs.
JAXFHE_DEVICE constexpr int dft32_nth_input(int n) { return (n >> 2) + 8 * (n & 3); }
JAXFHE_DEVICE constexpr int dft32_nth_output(int n) { return (n >> 3) + 4 * (n & 7); }

// Evaluates sum_j x[j] X^j at w exp(2 pi i k / 32), as 4 x 4 x 2. `twiddle(e)` gives entry e of w's
// Dft32Twiddles. 448 FP64 instructions, or 380 if w is known to be 1.
template <bool kAtOne = false, class Table>
JAXFHE_DEVICE void dft32(double2 (&x)[32], Table twiddle) {
  const Radix4Twiddles outer{twiddle(0), twiddle(1), twiddle(2)};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    if (kAtOne) {
      radix4(x[j], x[j + 8], x[j + 16], x[j + 24]);
    } else {
      radix4(x[j], x[j + 8], x[j + 16], x[j + 24], outer);
    }
  }
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    const Radix4Twiddles inner{twiddle(3 + 3 * block), twiddle(4 + 3 * block),
                               twiddle(5 + 3 * block)};
#pragma unroll
    for (int j = 8 * block; j < 8 * block + 2; ++j) {
      if (kAtOne && block == 0) {
        radix4(x[j], x[j + 2], x[j + 4], x[j + 6]);
      } else if (kAtOne && block == 2) {
        radix4<true>(x[j], x[j + 2], x[j + 4], x[j + 6], inner);
      } else {
        radix4(x[j], x[j + 2], x[j + 4], x[j + 6], inner);
      }
    }
#pragma unroll
    for (int k = block; k < 8; k += 4) {
      const Twiddle last = twiddle(15 + k);
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {  // twiddle k + 8 is i times twiddle k
        double2 &a = x[dft32_slot(k + 8 * turn)], &b = x[dft32_slot(k + 8 * turn) + 1];
        if (turn) b = times_i(b);
        if (kAtOne && k == 0) {
          radix2(a, b);
        } else {
          radix2(a, b, last);
        }
      }
    }
  }
}

}  // namespace jaxfhe::cuda
