// What the operating system says about processors. Only Linux says which one a thread is on.
#pragma once

namespace jaxfhe {

constexpr int kUnknownProcessor = -1;

// How many this thread may run on.
int usable_processors();

int current_processor();

// If this thread is on `processor`, moves it to another. Afterwards it may again run on any.
void move_off(int processor);

}  // namespace jaxfhe
