// Memory that starts at the start of a page.
#pragma once

#include <vector>

#include "simd.h"

namespace jaxfhe::JAXFHE_ISA {

// A processor reads ahead as far as the end of a page of this size. So if two threads write to one
// page, each keeps taking cache lines that the other is using.
constexpr int64_t kPageBytes = 4096;

// Zeroed arrays of equal length.
template <class T>
class Arrays {
 public:
  // If `apart`, a page that is never used lies between one array and the next. If not, the arrays
  // start in different sets of the cache, which suits a thread that works on many at once.
  Arrays(int64_t count, int64_t length, bool apart)
      : stride_(stride_bytes(length * sizeof(T), apart) / sizeof(T)),
        pages_(count * stride_ * sizeof(T) / kPageBytes + 1) {}

  T* operator[](int64_t index) { return reinterpret_cast<T*>(pages_.data()) + index * stride_; }
  int64_t stride() const { return stride_; }

 private:
  struct alignas(kPageBytes) Page {
    unsigned char bytes[kPageBytes];
  };

  static int64_t stride_bytes(int64_t bytes, bool apart) {
    constexpr int64_t kStagger = 17 * sizeof(Complex);  // odd, and about a quarter of the sets
    return apart ? ((bytes + kPageBytes - 1) / kPageBytes + 1) * kPageBytes : bytes + kStagger;
  }

  int64_t stride_;
  std::vector<Page> pages_;
};

}  // namespace jaxfhe::JAXFHE_ISA
