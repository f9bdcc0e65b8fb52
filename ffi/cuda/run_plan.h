// Launches the kernels that a plan names.
#pragma once

#include "job.h"
#include "plan.h"

namespace jaxfhe::cuda {

// Enough for any plan on any card.
size_t scratch_bytes(const Geometry& geometry, int rows);

cudaError_t launch_plan(const Plan& plan, const Job& job, Card card, cudaStream_t stream);

}  // namespace jaxfhe::cuda
