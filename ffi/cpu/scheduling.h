// Spreads a job over XLA's threads. Nothing here blocks: a future says when the job is done.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "kernel.h"
#include "pairing.h"
#include "processors.h"
#include "xla/ffi/api/ffi.h"

namespace jaxfhe {

namespace ffi = xla::ffi;

// This library's tasks that are queued or running, for all callers and devices. A task uncounts
// itself before it reports, because the report may start the program's next job at once.
inline std::atomic<int64_t> open_tasks{0};

// Runs work(range) over parts of [0, count), each at most `limit` long. The parts are of even
// length and, if possible, a multiple of the threads in number: all finish together.
template <class Work>
ffi::Future in_parallel(ffi::ThreadPool& pool, int64_t count, int64_t limit, Work work) {
  const int64_t tasks = std::max<int64_t>(1, std::min(count, pool.num_threads()));
  const int64_t parts = std::min(count, (count + tasks * limit - 1) / (tasks * limit) * tasks);
  ffi::CountDownPromise done(tasks);
  ffi::Future future(done);
  auto task = [=, next = std::make_shared<std::atomic<int64_t>>(0)]() mutable {
    ffi::Error outcome = ffi::Error::Success();
    try {
      for (int64_t part; (part = next->fetch_add(1)) < parts;) {
        work(Range{count * part / parts, count * (part + 1) / parts});
      }
    } catch (const std::exception& error) {
      outcome = ffi::Error::Internal(std::string("jaxfhe: ") + error.what());
    }
    open_tasks--;
    done.CountDown(outcome);
  };
  open_tasks += tasks;
  for (int64_t i = 0; i < tasks; i++) pool.Schedule(decltype(task)(task));
  return future;
}

// The pool's threads that can run at once. With many CPU devices it has more than processors.
inline int64_t simultaneous_threads(const ffi::ThreadPool& pool) {
  return std::min<int64_t>(pool.num_threads(), usable_processors());
}

// Offers each of one or more rows to two threads.
inline ffi::Future in_pairs(ffi::ThreadPool& pool, const Kernel& kernel, const Rotation& job,
                            int64_t rows) {
  const auto is_crowded = [threads = simultaneous_threads(pool)] { return open_tasks > threads; };
  // Whatever can fail is done before any thread has the job's buffers.
  std::vector<std::shared_ptr<Pairing>> pairings;
  for (int64_t row = 0; row < rows; row++) {
    pairings.push_back(std::make_shared<Pairing>(kernel.in_phases(job, row), is_crowded));
  }
  ffi::CountDownPromise done(rows);
  ffi::Future future(done);
  open_tasks += 2 * rows;
  for (int64_t task = 0; task < 2 * rows; task++) {
    pool.Schedule([done, pairing = pairings[task % rows]]() mutable {
      const bool completed = pairing->join();
      open_tasks--;
      if (completed) done.CountDown();
    });
  }
  return future;
}

}  // namespace jaxfhe
