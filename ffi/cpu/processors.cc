#include "processors.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <thread>

namespace jaxfhe {

#ifdef __linux__

int usable_processors() {
  cpu_set_t usable;
  if (sched_getaffinity(0, sizeof usable, &usable) != 0) return std::thread::hardware_concurrency();
  return CPU_COUNT(&usable);
}

int current_processor() { return sched_getcpu(); }

void move_off(int processor) {
  if (processor == kUnknownProcessor || processor != current_processor()) return;
  cpu_set_t usable;
  if (sched_getaffinity(0, sizeof usable, &usable) != 0) return;
  cpu_set_t others = usable;
  CPU_CLR(processor, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof usable, &usable);
}

#else

int usable_processors() { return std::thread::hardware_concurrency(); }

int current_processor() { return kUnknownProcessor; }

void move_off(int) {}

#endif

}  // namespace jaxfhe
