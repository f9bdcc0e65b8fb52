// Reads the transformed key, whose layout kernel.h gives.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// A vector of eight lanes takes its upper four from the second half of the step.
constexpr int kKeyHalves = kLanes / kKeyLanes;

// Reads consecutive entries of one step.
class KeyReader {
 public:
  KeyReader(const Geometry& geometry, const double* step)
      : next_(step),
        point_words_(geometry.step_polynomials() * kKeyEntry),
        upper_offset_(geometry.step_words() / 2) {}

  // A reader that starts so many points further on.
  KeyReader skip(int64_t points) const {
    KeyReader reader = *this;
    reader.next_ += points * point_words_;
    return reader;
  }

  JAXFHE_INLINE Complex next() {
    const double* entry = next_;
    next_ += kKeyEntry;
    return fetch({lanes(entry), lanes(entry + kKeyLanes)});
  }

 private:
  JAXFHE_INLINE Doubles lanes(const double* from) const {
#ifdef __AVX512F__
    return _mm512_mask_broadcast_f64x4(_mm512_castpd256_pd512(load<__m256d>(from)), 0xf0,
                                       load<__m256d>(from + upper_offset_));
#else
    return load<Doubles>(from);
#endif
  }

  const double* next_;
  int64_t point_words_;
  [[maybe_unused]] int64_t upper_offset_;
};

// Fetches one step's worth of key, from `lead_bytes` past the start of `step`, in `calls` even
// portions. Called from the innermost loops, it keeps the memory busy while the arithmetic is: the
// key is far larger than any cache.
class KeyPrefetcher {
 public:
  // The entries that a call requests, whatever its portion. Two are about the portion of a single
  // row with two levels. A loop over the exact portion would cost a batch more than it saved.
  static constexpr int kEntries = 2;

  KeyPrefetcher() = default;
  KeyPrefetcher(const Geometry& geometry, const double* step, int64_t lead_bytes, int64_t calls)
      : next_(reinterpret_cast<uintptr_t>(step) + lead_bytes),
        upper_offset_(geometry.step_bytes() / 2),
        stride_((geometry.step_bytes() / kKeyHalves + calls - 1) / calls) {}

  JAXFHE_INLINE void operator()() {
    for (int half = 0; half < kKeyHalves; half++) {
      for (int entry = 0; entry < kEntries; entry++) {
        request_line(next_ + half * upper_offset_ + entry * kLineBytes);
      }
    }
    next_ += stride_;
  }

 private:
  static constexpr int kLineBytes = 64;
  static_assert(kKeyEntry * sizeof(double) == kLineBytes);

  uintptr_t next_ = 0;
  uintptr_t upper_offset_ = 0, stride_ = 0;
};

}  // namespace jaxfhe::JAXFHE_ISA
