// The shape of a rotation, and what the kernels can hold of it. It needs nothing of CUDA.
#pragma once

#include <cstdint>
#include <optional>

#ifdef __CUDACC__
#define JAXFHE_ANYWHERE __host__ __device__ __forceinline__
#else
#define JAXFHE_ANYWHERE inline
#endif

namespace jaxfhe::cuda {

// Mirrors `Geometry` in Python.
struct Geometry {
  int lwe_dimension, glwe_dimension, polynomial_size, base_log, levels, grouping;

  JAXFHE_ANYWHERE int steps() const { return lwe_dimension / grouping; }
  JAXFHE_ANYWHERE int ggsws_per_step() const { return grouping == 1 ? 1 : 1 << grouping; }
  JAXFHE_ANYWHERE int polynomials() const { return glwe_dimension + 1; }
  JAXFHE_ANYWHERE int accumulator_words() const { return polynomials() * polynomial_size; }

  // Whether the register-FFT kernels serve this shape. Larger bases would bring a product too close
  // to 2^63, where their conversion to integers saturates.
  bool tuned() const {
    if (glwe_dimension != 1 || polynomial_size != 2048) return false;
    if (levels == 2) return grouping == 1 && base_log == 16;  // the two halves of a word
    return levels == 1 && ((grouping == 1 && base_log <= 23) || (grouping == 4 && base_log <= 22));
  }
};

inline bool is_power_of_two(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

// From the six fields of a Geometry. Python has checked them already, and named the one at fault.
inline std::optional<Geometry> read_geometry(const int32_t* fields) {
  const Geometry g{fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
  const auto within = [](int value, int low, int high) { return low <= value && value <= high; };
  const bool supported = within(g.lwe_dimension, 1, 1 << 16) && within(g.glwe_dimension, 1, 4) &&
                         within(g.polynomial_size, 256, 8192) &&
                         is_power_of_two(g.polynomial_size) && within(g.base_log, 1, 32) &&
                         within(g.levels, 1, 32 / g.base_log) && within(g.grouping, 1, 4) &&
                         g.lwe_dimension % g.grouping == 0;
  return supported ? std::optional(g) : std::nullopt;
}

// How many clusters of each size a Hopper card holds at once. A cluster must lie within one group
// of multiprocessors, so the counts differ from chip to chip, and a small MIG slice may hold none.
struct Clusters {
  int32_t of_two, of_four, of_eight;
};

constexpr int64_t kMaxRows = 1 << 30;  // of one call

// The only base of the classical throughput kernel with one level. As a constant it is worth 2%.
constexpr int kThroughputBaseLog = 23;

constexpr int kMaxMultiBitRows = 80;  // of a wave whose bundles pass through a ring
constexpr int kTileRows = 8;          // rows whose bundles one tensor-core product builds
JAXFHE_ANYWHERE constexpr int builder_count(int sms, int rows, int sms_per_row) {
  const int spare = sms - rows * sms_per_row;
  return sms_per_row == 1 && spare > sms / 2 ? sms / 2 : spare;  // see Role in ring.cuh
}

}  // namespace jaxfhe::cuda
