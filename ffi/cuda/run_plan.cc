#include "run_plan.h"

namespace jaxfhe::cuda {
namespace {

cudaError_t launch_kernel(Kernel kernel, const Job& job, Card card, cudaStream_t stream) {
  const bool classical = job.geometry.grouping == 1;
  switch (kernel) {
    case Kernel::kGeneral:
      return launch_general(job, stream);
    case Kernel::kPortable:
      return classical ? launch_portable(job, stream)
                       : launch_portable_multi_bit(job, card.sms, stream);
    case Kernel::kThroughput:
      if (!classical) return launch_multi_bit_throughput(job, stream);
      return (job.geometry.levels == 2 ? launch_two_level_throughput : launch_throughput)(job,
                                                                                          stream);
    case Kernel::kHalfSm:
      return launch_half_sm(job, stream);
    default:
      return classical
                 ? launch_latency(job, sms_per_row(kernel), stream)
                 : launch_multi_bit(job, sms_per_row(kernel), usable_sms(kernel, card), stream);
  }
}

bool may_use_ring(const Geometry& geometry) { return geometry.tuned() && geometry.grouping > 1; }

}  // namespace

size_t scratch_bytes(const Geometry& geometry, int rows) {
  if (!geometry.tuned()) return general_scratch_bytes(geometry, rows);
  return may_use_ring(geometry) ? multi_bit_scratch_bytes(geometry, rows) : 0;
}

cudaError_t launch_plan(const Plan& plan, const Job& job, Card card, cudaStream_t stream) {
  int first = 0;
  for (const Run& run : plan.runs) {
    // The hardware starts a kernel's next wave by itself, unless all blocks must be resident at
    // once.
    const bool uses_ring = may_use_ring(job.geometry) && run.kernel != Kernel::kThroughput;
    const int launches = uses_ring ? run.waves : 1;
    const int rows = run.rows_per_wave * (run.waves / launches);
    for (int i = 0; i < launches; ++i, first += rows) {
      if (const cudaError_t error = launch_kernel(run.kernel, job.slice(first, rows), card, stream))
        return error;
    }
  }
  return cudaSuccess;
}

}  // namespace jaxfhe::cuda
