// The price of a plan, which jaxfhe/backends/cuda.py asks for. This is built into the CPU library,
// since every installation has that one.
#include <algorithm>
#include <exception>

#include "plan.h"

namespace jaxfhe::cuda {

// The planned time of one call, or -1 if no such kernel serves that geometry on such a card.
extern "C" __attribute__((visibility("default"))) double jaxfhe_cuda_seconds(
    const int32_t* fields, int64_t rows, int sms, bool hopper, int clusters_of_two,
    int clusters_of_four, int clusters_of_eight, const char* kernel) {
  try {
    const int planned = int(std::clamp<int64_t>(rows, 0, kMaxRows));
    const Card card{sms, hopper, {clusters_of_two, clusters_of_four, clusters_of_eight}};
    const Plan chosen = plan(read_geometry(fields).value(), card, planned, kernel).value();
    return rows > kMaxRows ? chosen.seconds * rows / kMaxRows : chosen.seconds;
  } catch (const std::exception&) {
    return -1;
  }
}

}  // namespace jaxfhe::cuda
