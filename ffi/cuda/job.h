// What a launch is asked to do, and the launcher of each kernel.
//
// A launcher only enqueues work on the job's stream: it allocates nothing, waits for nothing and
// keeps no state, so it can be captured in a CUDA graph and called from any thread for any device.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "geometry.h"

#define JAXFHE_DEVICE __device__ __forceinline__

namespace jaxfhe::cuda {

// A batch of blind rotations. Every pointer is to device memory.
struct Job {
  Geometry geometry;
  const void* key;         // as laid out in key.h
  const uint32_t* lwe;     // [rows][n + 1]
  const uint32_t* tables;  // [rows][N >> box_log]
  uint32_t* accumulators;  // [rows][k + 1][N]
  void* scratch;
  int box_log;  // log2 of the coefficients that one table entry fills
  int rows;

  // The same job, cut down to `count` rows from `first`.
  JAXFHE_ANYWHERE Job slice(int first, int count = 1) const {
    Job part = *this;
    part.lwe += size_t(first) * (geometry.lwe_dimension + 1);
    part.tables += size_t(first) * (geometry.polynomial_size >> box_log);
    part.accumulators += size_t(first) * geometry.accumulator_words();
    part.rows = count;
    return part;
  }
};

cudaError_t count_clusters(int sms, Clusters& clusters);  // of the current device

// Classical rotations of the tuned shape. They take any number of rows and no scratch.
cudaError_t launch_throughput(const Job& job, cudaStream_t stream);
cudaError_t launch_two_level_throughput(const Job& job, cudaStream_t stream);
cudaError_t launch_half_sm(const Job& job, cudaStream_t stream);  // one level only
cudaError_t launch_latency(const Job& job, int sms_per_row, cudaStream_t stream);
cudaError_t launch_portable(const Job& job, cudaStream_t stream);

// Multi-bit rotations of the tuned shape, one wave a call: at most kMaxMultiBitRows rows, which
// must leave some of the `sms` multiprocessors free to build bundles. The card must be able to hold
// all `sms` at once, in clusters of `sms_per_row`.
size_t multi_bit_scratch_bytes(const Geometry& geometry, int rows);
cudaError_t launch_multi_bit(const Job& job, int sms_per_row, int sms, cudaStream_t stream);
cudaError_t launch_portable_multi_bit(const Job& job, int sms, cudaStream_t stream);
// This one takes any number of rows and no scratch.
cudaError_t launch_multi_bit_throughput(const Job& job, cudaStream_t stream);

// Every other shape.
size_t general_scratch_bytes(const Geometry& geometry, int rows);
cudaError_t launch_general(const Job& job, cudaStream_t stream);

// The most shared memory that a block of a portable or general kernel asks for.
constexpr int kPortableSharedBytes = 99 * 1024;

// Fails if the library has no code that the current device can run.
cudaError_t probe_device_code();

}  // namespace jaxfhe::cuda
