// Blind rotation, classical and multi-bit; matches `jaxfhe.scheme.rotation`.
#pragma once

#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "external_product.h"
#include "fft.h"
#include "kernel.h"
#include "key.h"
#include "pages.h"
#include "polynomial.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// Rotates a few rows in step, so that each slice of the key comes from memory once for them all.
// P is k + 1.
//
// A classical step is ACC += GGSW (X^a ACC - ACC). A multi-bit step is ACC = (the sum over patterns
// u of X^e_u GGSW_u) ACC. Either is begin() on each polynomial, multiply(), and finish() on each.
template <int P>
class BlindRotation final : public PhasedRotation {
 public:
  BlindRotation(const Rotation& job, Range rows, bool for_two_threads)
      : job_(job),
        geometry_(job.geometry),
        size_(geometry_.polynomial_size),
        first_row_(rows.begin),
        rows_(rows.end - rows.begin),
        fft_(size_),
        // decompose_difference() needs room for one more vector.
        accumulators_(rows_ * P, size_ + kWordLanes, for_two_threads),
        digits_(2, size_, for_two_threads),
        points_(geometry_.levels * outputs(), fft_.points(), for_two_threads),
        spectra_{points_[0], points_.stride(), geometry_.levels * outputs(), outputs()},
        butterflies_(fft_.butterflies(spectra_)),
        workers_{new_worker(0), new_worker(1)} {
    for (int64_t level = 0; level < geometry_.levels; level++) {
      levels_.emplace_back(geometry_, level);
    }
    for (int64_t row = 0; row < rows_; row++) {
      spread_table(job_.tables + (first_row_ + row) * job_.table_size, job_.table_size,
                   switch_modulus(lwe(row)[geometry_.lwe_dimension], size_), size_,
                   accumulators_[row * P + P - 1]);
    }
  }

  // All of the work, on one thread.
  void run() {
    Worker& worker = workers_[0];
    for (int64_t step = 0; step < geometry_.steps(); step++) {
      worker.prefetcher = prefetcher(step, Share::kWhole);
      for (int64_t first = 0; first < rows_ * P; first += spectra_.outputs) {
        const int64_t end = first + spectra_.outputs;
        for (int64_t i = first; i < end; i++) begin(step, i, i - first, worker);
        multiply(step, Share::kWhole, worker);
        for (int64_t i = first; i < end; i++) finish(i, i - first, worker);
      }
    }
    for (int64_t i = 0; i < rows_ * P; i++) write_result(i);
  }

  const Geometry& geometry() const override { return geometry_; }
  int64_t phases() const override { return kPhasesPerStep * geometry_.steps() + 1; }

  // For a single row. Threads divide the polynomials between one multiply() and the next, and the
  // points within it. So accumulators stay with their threads, and each reads half of the key.
  void run(int64_t phase, Share share) noexcept override {
    Worker& worker = workers_[share == Share::kSecond];
    const int64_t step = phase / kPhasesPerStep;
    if (phase % kPhasesPerStep == 1) return multiply(step, share, worker);
    const Range own = part_of(P, share);
    for (int64_t i = own.begin; i < own.end && step > 0; i++) finish(i, i, worker);
    if (step == geometry_.steps()) {
      for (int64_t i = own.begin; i < own.end; i++) write_result(i);
      return;
    }
    worker.prefetcher = prefetcher(step, share);
    for (int64_t i = own.begin; i < own.end; i++) begin(step, i, i, worker);
  }

 private:
  // What each thread has to itself.
  struct alignas(kSharingBytes) Worker {
    int32_t* digits;
    Monomials monomials;
    KeyPrefetcher prefetcher;
  };

  Worker new_worker(int index) {
    return {digits_[index], Monomials(fft_, rows_ * geometry_.patterns()), KeyPrefetcher()};
  }

  // The polynomials that are multiplied together. A classical step is done row by row, to stay in
  // the level-1 cache. A multi-bit step has more key than the level-2 cache holds, so there all
  // rows take each point of it together.
  int64_t outputs() const { return is_classical() ? P : P * rows_; }

  // Decomposes accumulator `index`, and starts to transform each level's spectrum `slot`.
  void begin(int64_t step, int64_t index, int64_t slot, Worker& worker) {
    for (int64_t level = 0; level < geometry_.levels; level++) {
      levels_[level].apply([&](auto digit) {
        if (!is_classical()) return decompose(accumulators_[index], size_, digit, worker.digits);
        const int64_t power = switch_modulus(lwe(index / P)[step], size_);
        decompose_difference(accumulators_[index], size_, power, digit, worker.digits);
      });
      fft_.begin(worker.digits, spectra_[level * spectra_.outputs + slot], worker.prefetcher);
    }
  }

  void multiply(int64_t step, Share share, Worker& worker) {
    if (!is_classical()) return multiply_by_bundles(step, share, worker);
    const KeyReader key(geometry_, step_key(step));
    if constexpr (kResiduesFit<P>) {
      const auto multiply_leaf = [key, spectra = spectra_, &worker](const Leaf& leaf) {
        multiply_residues<P>(spectra, leaf, key.skip(leaf.points.begin), worker.prefetcher);
      };
      if (geometry_.levels == 1) {
        return fft_.round_trip<LastPass::kByProduct>(spectra_, share, multiply_leaf,
                                                     worker.prefetcher);
      }
    }
    const auto multiply_leaf = [key, spectra = spectra_](const Leaf& leaf) {
      multiply_by_ggsw<P>(spectra, leaf.points, key.skip(leaf.points.begin));
    };
    fft_.round_trip<LastPass::kByFft>(spectra_, share, multiply_leaf, worker.prefetcher);
  }

  void multiply_by_bundles(int64_t step, Share share, Worker& worker) {
    const KeyReader key(geometry_, step_key(step));
    const int64_t patterns = geometry_.patterns();
    Monomials& monomials = worker.monomials;
    for (int64_t row = 0; row < rows_; row++) {
      for (int64_t pattern = 1; pattern < patterns; pattern++) {
        monomials.set(row * patterns + pattern, exponent(step, row, pattern));
      }
    }
    const auto multiply_leaf = [&](const Leaf& leaf) {
      KeyPrefetcher prefetch = worker.prefetcher;  // A copy can stay in registers.
      for (int64_t point = leaf.points.begin; point < leaf.points.end; point++) {
        const int64_t turn = reverse_bits(point, fft_.points());
        for (int64_t row = 0; row < rows_; row++) {
          const auto weight = [&](int64_t u) { return monomials.at(row * patterns + u, turn); };
          multiply_by_bundle<P>(spectra_, row, point, key.skip(point), patterns, weight, prefetch);
        }
      }
      worker.prefetcher = prefetch;
    };
    fft_.round_trip<LastPass::kByFft>(spectra_, share, multiply_leaf, worker.prefetcher);
  }

  // Takes the product in spectrum `slot` back to accumulator `index`.
  void finish(int64_t index, int64_t slot, Worker& worker) {
    if (!is_classical()) std::memset(accumulators_[index], 0, size_ * sizeof(uint32_t));
    fft_.finish(spectra_[slot], accumulators_[index], worker.prefetcher);
  }

  void write_result(int64_t index) {
    std::memcpy(job_.accumulators + (first_row_ * P + index) * size_, accumulators_[index],
                size_ * sizeof(uint32_t));
  }

  // Half of the calls fetch half of the key, so a share decides only where they start.
  KeyPrefetcher prefetcher(int64_t step, Share share) const {
    const double* own = step_key(step) + part_of(geometry_.step_words() / kKeyHalves, share).begin;
    // All of the rows share out fetching the next step's key.
    if (is_classical()) return {geometry_, own, geometry_.step_bytes(), rows_ * butterflies_};
    // The cache cannot hold a whole step of this key, so it is fetched just ahead of its use. The
    // bundles take most of the time, and so make most of the calls. The lead must outlast what is
    // left to the butterflies after the last bundle.
    constexpr int64_t kLeadBytes = 32768 / kKeyHalves;
    const int64_t ggsws = rows_ * fft_.points() * geometry_.levels * geometry_.patterns();
    return {geometry_, own, kLeadBytes, butterflies_ + ggsws * prefetches_per_ggsw(P)};
  }

  // e_u: the sum of the mask elements that u selects, the first by its highest bit, rounded once.
  int64_t exponent(int64_t step, int64_t row, int64_t pattern) const {
    const int64_t grouping = geometry_.grouping;
    uint32_t sum = 0;
    for (int64_t i = 0; i < grouping; i++) {
      if (pattern >> (grouping - 1 - i) & 1) sum += lwe(row)[step * grouping + i];
    }
    return switch_modulus(sum, size_);
  }

  bool is_classical() const { return geometry_.grouping == 1; }
  const double* step_key(int64_t step) const { return job_.key + step * geometry_.step_words(); }
  const uint32_t* lwe(int64_t row) const {
    return job_.lwe + (first_row_ + row) * (geometry_.lwe_dimension + 1);
  }

  const Rotation job_;
  const Geometry geometry_;
  const int64_t size_, first_row_, rows_;
  const Fft fft_;
  Arrays<uint32_t> accumulators_;  // polynomial `index % P` of row `index / P`
  Arrays<int32_t> digits_;
  Arrays<Complex> points_;
  const Spectra spectra_;  // in points_
  const int64_t butterflies_;
  std::vector<Digit> levels_;
  Worker workers_[2];
};

// Calls work(P) with P, the polynomials in an accumulator, as a constant.
template <class Work>
auto with_polynomials(const Geometry& geometry, const Work& work) {
  static_assert(kMaxGlweDimension == 4);
  switch (geometry.glwe_dimension) {
    case 1:
      return work(std::integral_constant<int, 2>());
    case 2:
      return work(std::integral_constant<int, 3>());
    case 3:
      return work(std::integral_constant<int, 4>());
    default:
      return work(std::integral_constant<int, 5>());
  }
}

inline void blind_rotate(const Rotation& job, Range rows) {
  with_polynomials(job.geometry, [&](auto p) { BlindRotation<p>(job, rows, false).run(); });
}

inline std::unique_ptr<PhasedRotation> in_phases(const Rotation& job, int64_t row) {
  return with_polynomials(job.geometry, [&](auto p) {
    return std::unique_ptr<PhasedRotation>(new BlindRotation<p>(job, {row, row + 1}, true));
  });
}

}  // namespace jaxfhe::JAXFHE_ISA
