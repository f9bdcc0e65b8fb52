// One pass over a keyswitch's digits, for limb_product.h.
#include <algorithm>

#include "kernel.h"

namespace jaxfhe {

void survey_digits(LimbProduct& job) {
  for (int64_t row = 0; row < job.rows; row++) {
    const int8_t* digits = job.digits + row * job.depth;
    int8_t least = 0, most = 0;
    uint32_t sum = 0;
    for (int64_t i = 0; i < job.depth; i++) {
      least = std::min(least, digits[i]), most = std::max(most, digits[i]);
      sum += digits[i];
    }
    job.digit_sums.push_back(sum);
    job.largest_digit = std::max<int>({job.largest_digit, -least, most});
  }
}

}  // namespace jaxfhe
