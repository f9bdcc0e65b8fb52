// The negacyclic transform, arranged so that all but one of its passes never mix vector lanes.
//
// A real polynomial modulo X^N + 1 is folded to z_j = x_j + i x_(j + M), with M = N / 2, and
// evaluated at the M roots zeta^(1 + 4 f) of X^M - i, where zeta = exp(i pi / N). Each pass splits
// a residue modulo X^size - w^R into the R residues modulo X^(size / R) - w exp(2 pi i c / R), so
// the twist is part of the twiddles.
//
// The first pass has radix kLanes and ends in a transposition, after which each lane holds a
// residue of its own. In the end, lane l of point p holds frequency f = l + kLanes reverse(p).
#pragma once

#include <type_traits>
#include <vector>

#include "butterflies.h"
#include "kernel.h"
#include "key.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// Spectra that are transformed together, in place.
struct Spectra {
  Complex* data;
  int64_t stride;
  int64_t inputs;   // the first so many are transformed forward,
  int64_t outputs;  // and the first so many back

  Complex* operator[](int64_t index) const { return data + index * stride; }
};

// The innermost pass splits residues of this many points into single ones.
constexpr int kLastRadix = 4;

// Who runs that pass, forward and back. A product can keep its points in registers meanwhile.
enum class LastPass { kByFft, kByProduct };

// Adjacent points of all the spectra, which are ready for a product.
struct Leaf {
  Range points;
  const Complex* twiddles;  // of the last pass: kLastRadix - 1 for each residue
};

// A product of polynomials is begin() on each input, one round_trip(), and finish() on each output.
class Fft {
 public:
  explicit Fft(int64_t polynomial_size)
      : size_(polynomial_size), points_(size_ / 2 / kLanes), roots_(roots_of_unity()) {
    for (int j = 1; j < kLanes; j++) {
      const Root w = root(j * points_);
      first_twiddles_[j - 1] = {broadcast(w.re), broadcast(w.im)};
    }
    twiddles_.reserve(points_);
    add_branch_twiddles(points_, 0);
  }

  // The vectors in a spectrum.
  int64_t points() const { return points_; }

  // The butterflies in a product of `spectra`, each of which calls the prefetcher.
  int64_t butterflies(const Spectra& spectra) const {
    int64_t count = points_ / kLanes;
    for (int64_t size = points_; size > 1; size /= radix(size)) count += points_ / radix(size);
    return count * (spectra.inputs + spectra.outputs);
  }

  // zeta^exponent.
  Root root(int64_t exponent) const {
    return roots_[(exponent & (2 * size_ - 1)) * (kMaxPolynomialSize / size_)];
  }

  // The values of X^exponent at the kLanes frequencies from `first` on.
  Complex monomial(int64_t exponent, int64_t first) const {
    Complex values{};
    for (int lane = 0; lane < kLanes; lane++) {
      const Root value = root(exponent * (1 + 4 * (first + lane)));
      values.re[lane] = value.re, values.im[lane] = value.im;
    }
    return values;
  }

  // The first forward pass, and the outer one while the spectrum is still in the level-1 cache.
  void begin(const int32_t* polynomial, Complex* __restrict spectrum,
             KeyPrefetcher& prefetch) const {
    const int64_t points = points_, half = size_ / 2;
    for (int64_t point = 0; point < points; point += kLanes) {
      prefetch();
      Complex x[kLanes];
      JAXFHE_UNROLL
      for (int j = 0; j < kLanes; j++) {
        const int32_t* from = polynomial + point + j * points;
        x[j] = {to_doubles(from), to_doubles(from + half)};
      }
      evaluate(x, first_twiddles_);
      transpose(x);
      JAXFHE_UNROLL
      for (int j = 0; j < kLanes; j++) assign(spectrum[point + j], x[j]);
    }
    outer_pass<kSplit>(spectrum, prefetch);
  }

  // The passes between begin() and finish(), depth first to stay in the level-1 cache. Once a leaf
  // of the inputs' points is ready, multiply(leaf) must set those of the outputs. A share is half
  // of the points.
  template <LastPass kLastPass, class Multiply>
  void round_trip(const Spectra& spectra, Share share, const Multiply& multiply,
                  KeyPrefetcher& prefetch) const {
    const auto call = [](const void* erased, const Leaf& leaf) {
      (*static_cast<const Multiply*>(erased))(leaf);
    };
    const Trip<kLastPass> trip{spectra, call, &multiply};
    with_constant_points(
        [&](auto points) { descend_each<points>(trip, 0, twiddles_.data(), share, prefetch); });
  }

  // The last two inverse passes, which spoil the spectrum. It adds N / 2 times the inverse
  // transform, modulo 1, to a polynomial over the 32-bit torus.
  void finish(Complex* __restrict spectrum, uint32_t* __restrict polynomial,
              KeyPrefetcher& prefetch) const {
    const int64_t points = points_, half = size_ / 2;
    outer_pass<kMerge>(spectrum, prefetch);
    for (int64_t point = 0; point < points; point += kWordLanes) {
      JAXFHE_UNROLL
      for (int vector = 0; vector < 2; vector++) {
        prefetch();
        Complex x[kLanes];
        JAXFHE_UNROLL
        for (int j = 0; j < kLanes; j++) x[j] = fetch(spectrum[point + word_lane(vector, j)]);
        transpose(x);
        inverse_dft(x);
        JAXFHE_UNROLL
        for (int j = 0; j < kLanes; j++) assign(spectrum[point + word_lane(vector, j)], x[j]);
      }
    }
    // In the loop above, this would make too long a chain for the processor to overlap. The
    // twiddles wait until here because rounding leaves the multipliers idle, and shuffling does
    // not.
    for (int64_t point = 0; point < points; point += kWordLanes) {
      JAXFHE_UNROLL
      for (int j = 0; j < kLanes; j++) {
        const Complex a = untwist(fetch(spectrum[point + word_lane(0, j)]), j, first_twiddles_);
        const Complex b = untwist(fetch(spectrum[point + word_lane(1, j)]), j, first_twiddles_);
        uint32_t* to = polynomial + point + j * points;
        store(to, load<Words>(to) + to_torus(a.re, b.re));
        store(to + half, load<Words>(to + half) + to_torus(a.im, b.im));
      }
    }
  }

 private:
  static constexpr int kFewestPoints = kMinPolynomialSize / 2 / kLanes;
  static constexpr int kMostPoints = kMaxPolynomialSize / 2 / kLanes;

  // A residue of up to this many points is a leaf: it is finished, multiplied and turned back
  // whole.
  static constexpr int kLargestLeaf = 64;

  enum Direction { kSplit, kMerge };

  // The type of `multiply` is erased so that the passes are compiled once, not once per product.
  template <LastPass kLastPass>
  struct Trip {
    Spectra spectra;
    void (*call)(const void* multiply, const Leaf& leaf);
    const void* multiply;
  };

  // Radix 4, but for one pass where the size is not a power of 4. That leaves at least 16 points.
  static constexpr int radix(int64_t size) {
    if (__builtin_ctzll(size) % 2 == 0) return 4;
    return size == 32 ? 2 : 8;
  }

  // Calls work(points_) with a constant, which makes the strides of all passes constants too.
  template <int kPoints = kFewestPoints, class Work>
  void with_constant_points(const Work& work) const {
    if (points_ == kPoints) return work(std::integral_constant<int, kPoints>());
    if constexpr (kPoints < kMostPoints) with_constant_points<2 * kPoints>(work);
  }

  // Lays out, in the order of descend(), the size - 1 twiddles of the residue of `size` points
  // whose lowest frequency is `first`.
  void add_branch_twiddles(int64_t size, int64_t first) {
    add_pass_twiddles(size, first);
    const int parts = radix(size);
    for (int part = 0; part < parts; part++) {
      const int64_t own_first = lowest_frequency(size, first, part, parts);
      if (size / parts > kLargestLeaf) {
        add_branch_twiddles(size / parts, own_first);
      } else {
        add_leaf_twiddles(size / parts, own_first);
      }
    }
  }

  // The same in the order of leaf_passes().
  void add_leaf_twiddles(int64_t size, int64_t first) {
    for (int parts = 1; parts < size; parts *= 4) {
      for (int part = 0; part < parts; part++) {
        add_pass_twiddles(size / parts, lowest_frequency(size, first, part, parts));
      }
    }
  }

  void add_pass_twiddles(int64_t size, int64_t first) {
    const int parts = radix(size);
    for (int j = 1; j < parts; j++) twiddles_.push_back(monomial(j * size / parts, first));
  }

  // That of one part of a residue.
  int64_t lowest_frequency(int64_t size, int64_t first, int part, int parts) const {
    return first + reverse_bits(part, parts) * size_ / 2 / size;
  }

  // The pass over a whole spectrum.
  template <Direction kDirection>
  void outer_pass(Complex* spectrum, KeyPrefetcher& prefetch) const {
    with_constant_points([&](auto points) {
      pass<kDirection, points>({spectrum, 0, 1, 1}, 0, twiddles_.data(), prefetch);
    });
  }

  // The round trip of points [start, start + kSize).
  template <int kSize, LastPass kLastPass>
  static void descend(const Trip<kLastPass>& trip, int64_t start, const Complex* twiddles,
                      KeyPrefetcher& prefetch) {
    if constexpr (kSize <= kLargestLeaf) {
      constexpr int kEnd = kLastPass == LastPass::kByFft ? 1 : kLastRadix;
      leaf_passes<kSplit, kSize, kEnd>(trip.spectra, start, twiddles, prefetch);
      // The earlier passes have one twiddle for each residue that they have added.
      trip.call(trip.multiply, {{start, start + kSize}, twiddles + kSize / kLastRadix - 1});
      leaf_passes<kMerge, kSize, kEnd>(trip.spectra, start, twiddles, prefetch);
    } else {
      pass<kSplit, kSize>(trip.spectra, start, twiddles, prefetch);
      descend_each<kSize>(trip, start, twiddles, Share::kWhole, prefetch);
      pass<kMerge, kSize>(trip.spectra, start, twiddles, prefetch);
    }
  }

  // The same for a share of the parts that a pass has split them into.
  template <int kSize, LastPass kLastPass>
  static void descend_each(const Trip<kLastPass>& trip, int64_t start, const Complex* twiddles,
                           Share share, KeyPrefetcher& prefetch) {
    constexpr int kParts = radix(kSize), kStride = kSize / kParts;
    const Range parts = part_of(kParts, share);
    for (int64_t part = parts.begin; part < parts.end; part++) {
      const Complex* own_twiddles = twiddles + kParts - 1 + part * (kStride - 1);
      descend<kStride>(trip, start + part * kStride, own_twiddles, prefetch);
    }
  }

  // All passes between kResidues residues of kSize points and those of kEnd. Each goes over
  // all spectra before the next, which then never waits for its inputs.
  template <Direction kDirection, int kSize, int kEnd, int kResidues = 1>
  JAXFHE_INLINE static void leaf_passes(const Spectra& spectra, int64_t start,
                                        const Complex* twiddles, KeyPrefetcher& prefetch) {
    if constexpr (kSize > kEnd) {
      static_assert(radix(kSize) == 4);
      if (kDirection == kSplit) pass<kSplit, kSize, kResidues>(spectra, start, twiddles, prefetch);
      leaf_passes<kDirection, kSize / 4, kEnd, 4 * kResidues>(spectra, start,
                                                              twiddles + 3 * kResidues, prefetch);
      if (kDirection == kMerge) pass<kMerge, kSize, kResidues>(spectra, start, twiddles, prefetch);
    }
  }

  // One pass over kResidues adjacent residues of kSize points, whose twiddles are adjacent too.
  template <Direction kDirection, int kSize, int kResidues = 1>
  JAXFHE_INLINE static void pass(Spectra spectra, int64_t start, const Complex* __restrict twiddles,
                                 KeyPrefetcher& prefetcher) {
    constexpr int R = radix(kSize), kStride = kSize / R;
    KeyPrefetcher prefetch = prefetcher;  // A copy can stay in registers.
    for (int64_t i = 0; i < (kDirection == kSplit ? spectra.inputs : spectra.outputs); i++) {
      for (int residue = 0; residue < kResidues; residue++) {
        Complex* __restrict points = spectra[i] + start + residue * kSize;
        for (int j = 0; j < kStride; j++) {
          prefetch();
          if (kDirection == kSplit) split<R>(points + j, kStride, twiddles + residue * (R - 1));
          if (kDirection == kMerge) merge<R>(points + j, kStride, twiddles + residue * (R - 1));
        }
      }
    }
    prefetcher = prefetch;
  }

  int64_t size_, points_;
  const Root* roots_;
  Complex first_twiddles_[kLanes - 1];
  std::vector<Complex> twiddles_;
};

}  // namespace jaxfhe::JAXFHE_ISA
