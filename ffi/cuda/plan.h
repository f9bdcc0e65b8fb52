// Chooses the kernels for a batch, from their measured times. It needs nothing of CUDA, so that
// a machine with no compiler for it can still price a GPU.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "geometry.h"

namespace jaxfhe::cuda {

// kHalfSm and the following are Hopper's latency kernels, named for the multiprocessors of a row.
enum class Kernel {
  kGeneral,
  kPortable,
  kThroughput,
  kHalfSm,
  kOneSm,
  kTwoSms,
  kFourSms,
  kEightSms
};
constexpr std::string_view kKernelNames[] = {"general", "portable", "throughput", "half_sm",
                                             "one_sm",  "two_sms",  "four_sms",   "eight_sms"};

struct Card {
  int sms;
  bool hopper;  // compute capability 9.0 exactly, as no other card runs sm_90a code
  Clusters clusters;
};

inline int sms_per_row(Kernel kernel) {
  if (kernel == Kernel::kEightSms) return 8;
  return kernel == Kernel::kFourSms ? 4 : kernel == Kernel::kTwoSms ? 2 : 1;
}

// The multiprocessors that a kernel's clusters can fill.
inline int usable_sms(Kernel kernel, Card card) {
  if (kernel == Kernel::kEightSms) return 8 * card.clusters.of_eight;
  if (kernel == Kernel::kFourSms) return 4 * card.clusters.of_four;
  return kernel == Kernel::kTwoSms ? 2 * card.clusters.of_two : card.sms;
}

// `waves` equal waves of a kernel, one after the other.
struct Run {
  Kernel kernel;
  int rows_per_wave, waves;
};

struct Plan {
  std::vector<Run> runs;
  double seconds = 0;
};

// The quickest way through `rows` rows, with just the kernel named `only`, or with any if that is
// "auto". Its time never falls as the rows grow. Nothing, if no such kernel serves this geometry on
// this card.
std::optional<Plan> plan(const Geometry& geometry, Card card, int rows, std::string_view only);

}  // namespace jaxfhe::cuda
