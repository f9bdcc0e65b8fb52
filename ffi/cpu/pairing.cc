#include "pairing.h"

#include <algorithm>

namespace jaxfhe {
namespace {

constexpr int kPhasesPerStep = PhasedRotation::kPhasesPerStep;

// The first thread times at least this many steps alone, since the earliest run on cold caches.
constexpr int kTrialSteps = 4;

// How long the second thread waits for the trial to end, for each word of a step's key. A trial
// needs a few nanoseconds for each, and the default set has 8,192.
constexpr std::chrono::nanoseconds kTrialPerKeyWord{100};

// Reading the clock takes about as long as a signal between two cores, so it is done only so often.
constexpr int kStepsPerReview = 4, kPollsPerReading = 32;

// How far a pair may fall behind from one review to the next. It outlasts an interrupt, but is
// short beside the milliseconds for which a thread that has lost its processor stays away.
constexpr std::chrono::microseconds kPatience{250};

std::atomic<int64_t> all_shared_phases{0};

// Tells the processor that this thread only waits, which frees the core for its other hyperthread.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool Pairing::join() noexcept {
  if (!has_started_.exchange(true)) {
    if (!start_alone()) return true;
    work_on(Share::kFirst);
  } else if (offer_help()) {
    work_on(Share::kSecond);
  }
  return leave_or_complete();
}

// Runs whole steps until the second thread can take its half. False if the row is complete first.
bool Pairing::start_alone() {
  first_processor_ = current_processor();
  int64_t phase = 0;
  bool has_partner = false;
  while (phase < rotation_->phases() && !has_partner) {
    const int64_t end = std::min(phase + kPhasesPerStep, rotation_->phases());
    const auto start = Clock::now();
    while (phase < end) rotation_->run(phase++, Share::kWhole);
    step_alone_ = std::min(step_alone_, Clock::now() - start);
    has_partner = phase >= kTrialSteps * kPhasesPerStep && has_offer_;
  }
  second_.phases = phase;
  first_.phases = phase;  // The second thread waits for this.
  return phase < rotation_->phases();
}

// False if the first thread does not take the offer in time.
bool Pairing::offer_help() {
  // In a virtual machine, Linux often wakes both threads on one processor while another is idle,
  // and takes milliseconds to part them.
  move_off(first_processor_);
  has_offer_ = true;
  return wait_for(first_, 1, Clock::now() + kTrialPerKeyWord * rotation_->geometry().step_words());
}

// Runs one half of each phase, until the row is complete or the pair must part.
void Pairing::work_on(Share share) {
  Progress& own = share == Share::kFirst ? first_ : second_;
  const Progress& other = share == Share::kFirst ? second_ : first_;
  const int64_t start = own.phases, end = rotation_->phases();
  const Clock::duration pace = kStepsPerReview * step_alone_, slack = pace + kPatience;
  auto deadline = Clock::now() + slack;
  int64_t phase = start;
  while (phase < end && wait_for(other, phase, deadline)) {
    rotation_->run(phase, share);
    own.phases.store(++phase, std::memory_order_release);
    if ((phase - start) % (kStepsPerReview * kPhasesPerStep) != 0) continue;
    const auto now = Clock::now();
    if (now > deadline || is_crowded_()) break;
    // Time that the pair has gained is not saved up, or it could all be spent in one long wait.
    deadline = std::min(deadline + pace, now + slack);
  }
  if (share == Share::kSecond) all_shared_phases += phase - start;
}

// False if the other thread has left, or does not get that far in time.
bool Pairing::wait_for(const Progress& progress, int64_t phases, Clock::time_point deadline) const {
  for (int64_t poll = 1; progress.phases < phases; poll++) {
    if (poll % kPollsPerReading == 0 && (one_has_left_ || Clock::now() > deadline)) return false;
    relax();
  }
  return true;
}

// The first thread to get here leaves. The last does whatever is still to do.
bool Pairing::leave_or_complete() {
  if (!one_has_left_.exchange(true)) return false;
  const int64_t first = first_.phases, second = second_.phases;
  if (first < second) rotation_->run(first, Share::kFirst);
  if (second < first) rotation_->run(second, Share::kSecond);
  for (int64_t phase = std::max(first, second); phase < rotation_->phases(); phase++) {
    rotation_->run(phase, Share::kWhole);
  }
  return true;
}

int64_t shared_phases() { return all_shared_phases; }

}  // namespace jaxfhe
