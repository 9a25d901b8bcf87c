// Nodes of a graph that hold each other through shared pointers. A plain chain of them would be freed by
// recursion, and a long one would overflow the stack.
#pragma once

#include <utility>

namespace tilefuse {

template <class T>
struct DagNode {  // NOLINT(bugprone-crtp-constructor-accessibility): the nodes must stay aggregates.
  mutable const T* next_to_free = nullptr;
};

// Deletes a node. Those that it alone held are deleted after it, and not inside its destructor.
template <class T>
void free_dag_node(const T* node) {
  thread_local const T* waiting = nullptr;
  thread_local bool is_freeing = false;
  node->next_to_free = std::exchange(waiting, node);
  if (std::exchange(is_freeing, true)) return;
  while (waiting) delete std::exchange(waiting, waiting->next_to_free);
  is_freeing = false;
}

}  // namespace tilefuse
