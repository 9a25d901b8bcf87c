#pragma once

#include <functional>

namespace tilefuse::cuda::emulator {

// Does the work now, or whenever the graph that this thread is capturing is replayed.
void enqueue(std::function<void()> work);

}  // namespace tilefuse::cuda::emulator
