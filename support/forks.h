#pragma once

// TBB's workers do not survive a fork, and one of them may have held a lock that the child would wait for
// for ever. So the child of a process that has given TBB work keeps out of TBB.

namespace tilefuse {

// Whether this process is such a child.
bool is_tbb_lost();

// Call before giving TBB work. If it returns false, do the work on this thread.
[[nodiscard]] bool engage_tbb();

}  // namespace tilefuse
