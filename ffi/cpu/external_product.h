// The external product in the Fourier domain, where it is a small matrix product at each point.
// P is k + 1, and spectra are ordered [level][row][polynomial].
#pragma once

#include <vector>

#include "fft.h"
#include "kernel.h"
#include "key.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// Sets `sums` to one point of `inputs` digits times a GGSW, where digit(r) gives each.
template <int P, class Digits>
JAXFHE_INLINE void multiply_digits(Complex (&sums)[P], int64_t inputs, Digits digit,
                                   KeyReader& key) {
  const auto add_row = [&](int64_t r) {
    const Complex own = digit(r);
    JAXFHE_UNROLL
    for (Complex& sum : sums) sum = multiply_add(own, key.next(), sum);
  };
  const Complex first_digit = digit(0);
  JAXFHE_UNROLL
  for (Complex& sum : sums) sum = first_digit * key.next();
  JAXFHE_UNROLL
  for (int r = 1; r < P; r++) add_row(r);
  for (int64_t r = P; r < inputs; r++) add_row(r);
}

// One point of a single row's digits times a GGSW. The result replaces the first level's digits.
template <int P>
JAXFHE_INLINE void multiply_by_ggsw(const Spectra& spectra, int64_t point, KeyReader& key) {
  Complex sums[P];
  multiply_digits(sums, spectra.inputs, [&](int64_t r) { return fetch(spectra[r][point]); }, key);
  JAXFHE_UNROLL
  for (int c = 0; c < P; c++) assign(spectra[c][point], sums[c]);
}

// The same for several points.
template <int P>
JAXFHE_INLINE void multiply_by_ggsw(Spectra spectra, Range points, KeyReader key) {
  // A single level is the common case, and has a loop of its own with no other inside it.
  if (spectra.inputs == P) {
    for (int64_t p = points.begin; p < points.end; p++)
      multiply_by_ggsw<P>({spectra.data, spectra.stride, P, P}, p, key);
  } else {
    for (int64_t p = points.begin; p < points.end; p++) multiply_by_ggsw<P>(spectra, p, key);
  }
}

// Whether the last residues of P spectra leave half of the registers for twiddles, key and sums.
template <int P>
constexpr bool kResiduesFit = 2 * kLastRadix * P <= kRegisters / 2;

// The same for a leaf of a single level, with the last pass on either side done in registers.
template <int P>
JAXFHE_INLINE void multiply_residues(Spectra spectra, Leaf leaf, KeyReader key,
                                     KeyPrefetcher& prefetcher) {
  constexpr int R = kLastRadix;
  KeyPrefetcher prefetch = prefetcher;  // A copy can stay in registers.
  const Complex* twiddles = leaf.twiddles;
  for (int64_t point = leaf.points.begin; point < leaf.points.end; point += R, twiddles += R - 1) {
    Complex x[P][R];
    JAXFHE_UNROLL
    for (int r = 0; r < P; r++) {
      prefetch();
      JAXFHE_UNROLL
      for (int j = 0; j < R; j++) x[r][j] = fetch(spectra[r][point + j]);
      evaluate(x[r], twiddles);
    }
    JAXFHE_UNROLL
    for (int j = 0; j < R; j++) {
      const int own = reverse_bits(j, R);  // The key is in the order that split() would leave.
      Complex sums[P];
      multiply_digits(sums, P, [&](int64_t r) { return x[r][own]; }, key);
      JAXFHE_UNROLL
      for (int c = 0; c < P; c++) assign(x[c][own], sums[c]);
    }
    JAXFHE_UNROLL
    for (int c = 0; c < P; c++) {
      prefetch();
      inverse_dft(x[c]);
      JAXFHE_UNROLL
      for (int j = 0; j < R; j++) assign(spectra[c][point + j], untwist(x[c][j], j, twiddles));
    }
  }
  prefetcher = prefetch;
}

// The spectra of the monomials X^e_u that weigh a multi-bit step's GGSWs, for each row.
//
// From one point to another a monomial turns all its lanes by one angle, so a table of
// `points` angles serves every exponent.
class Monomials {
 public:
  Monomials(const Fft& fft, int64_t count) : fft_(fft), monomials_(count), turns_(fft.points()) {
    for (int64_t j = 0; j < fft.points(); j++) turns_[j] = {fft.root(4 * kLanes * j)};
  }

  void set(int64_t index, int64_t exponent) {
    monomials_[index] = {fft_.monomial(exponent, 0), exponent};
  }

  // The value at the point whose index, with its bits reversed, is `turn`.
  JAXFHE_INLINE Complex at(int64_t index, int64_t turn) const {
    const Monomial& monomial = monomials_[index];
    const Root angle = turns_[monomial.exponent * turn & (fft_.points() - 1)].angle;
    return monomial.first_point * Complex{broadcast(angle.re), broadcast(angle.im)};
  }

 private:
  struct Monomial {
    Complex first_point;
    int64_t exponent;
  };

  struct Turn {
    Root angle;
  };

  const Fft& fft_;
  std::vector<Monomial> monomials_;
  std::vector<Turn> turns_;
};

// So many times for each GGSW, multiply_by_bundle() calls the prefetcher.
constexpr int prefetches_per_ggsw(int polynomials) {
  return (polynomials * polynomials + KeyPrefetcher::kEntries - 1) / KeyPrefetcher::kEntries;
}

// The same for one of several rows and its bundle: the sum over patterns u of weight(u) GGSW_u,
// where pattern 0 has weight 1. The bundle is summed in registers and never stored.
template <int P, class Weight>
JAXFHE_INLINE void multiply_by_bundle(const Spectra& spectra, int64_t row, int64_t point,
                                      KeyReader key, int64_t patterns, Weight weight,
                                      KeyPrefetcher& prefetch) {
  const auto next = [&](int entry) {
    if (entry % KeyPrefetcher::kEntries == 0) prefetch();
    return key.next();
  };
  Complex sums[P] = {};
  for (int64_t first = row * P; first < spectra.inputs; first += spectra.outputs) {
    Complex bundle[P * P];
    JAXFHE_UNROLL
    for (int entry = 0; entry < P * P; entry++) bundle[entry] = next(entry);
    for (int64_t pattern = 1; pattern < patterns; pattern++) {
      const Complex monomial = weight(pattern);
      JAXFHE_UNROLL
      for (int entry = 0; entry < P * P; entry++) {
        bundle[entry] = multiply_add(monomial, next(entry), bundle[entry]);
      }
    }
    JAXFHE_UNROLL
    for (int entry = 0; entry < P * P; entry++) {
      Complex& sum = sums[entry % P];
      sum = multiply_add(spectra[first + entry / P][point], bundle[entry], sum);
    }
  }
  JAXFHE_UNROLL
  for (int c = 0; c < P; c++) assign(spectra[row * P + c][point], sums[c]);
}

}  // namespace jaxfhe::JAXFHE_ISA
