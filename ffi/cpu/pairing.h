// Lets two threads rotate one row, for as long as that is quicker than one thread.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>

#include "kernel.h"
#include "processors.h"

namespace jaxfhe {

// Two threads call join(), at any times. The first starts the row alone, and never waits for the
// second to come. Once both are there, each does half of a phase, and waits for the other's half.
//
// The pair must keep up with the pace that the first thread had alone. If it falls behind, for
// whatever reason, one thread leaves for good and the other completes the row. So every wait is
// short, and neither thread holds a lock.
class Pairing {
 public:
  // A thread also leaves once `is_crowded` says that other work needs it.
  Pairing(std::unique_ptr<PhasedRotation> rotation, std::function<bool()> is_crowded)
      : rotation_(std::move(rotation)), is_crowded_(std::move(is_crowded)) {}

  // True for the one thread that completes the row. The other never touches the job's buffers after
  // that, so the caller need not wait for it.
  bool join() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  // The number of phases of which one half is done.
  struct alignas(kSharingBytes) Progress {
    std::atomic<int64_t> phases{0};
  };

  bool start_alone();
  bool offer_help();
  void work_on(Share);
  bool wait_for(const Progress&, int64_t phases, Clock::time_point deadline) const;
  bool leave_or_complete();

  const std::unique_ptr<PhasedRotation> rotation_;
  const std::function<bool()> is_crowded_;
  std::atomic<bool> has_started_{false}, has_offer_{false}, one_has_left_{false};
  std::atomic<int> first_processor_{kUnknownProcessor};
  Clock::duration step_alone_ = Clock::duration::max();
  Progress first_, second_;
};

// How many phases the pairs of this process have shared.
int64_t shared_phases();

}  // namespace jaxfhe
