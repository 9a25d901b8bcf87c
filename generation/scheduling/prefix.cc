#include "generation/scheduling/prefix.h"

namespace tilefuse::generation {

// In a loop, since a long chain of destructors would overflow the stack.
Prefix::~Prefix() {
  std::shared_ptr<Prefix> ancestor = leave_parent();
  while (ancestor.use_count() == 1) ancestor = ancestor->leave_parent();
}

std::shared_ptr<Prefix> Prefix::leave_parent() {
  if (parent_) parent_->children_.erase(place_);
  return std::move(parent_);
}

std::shared_ptr<Prefix> Prefix::extended(std::span<const int64_t> block) {
  const auto [place, is_new] = children_.try_emplace({block.begin(), block.end()});
  if (!is_new) return place->second->shared_from_this();
  auto child = std::make_shared<Prefix>();
  child->parent_ = shared_from_this();
  child->place_ = place;
  place->second = child.get();
  return child;
}

}  // namespace tilefuse::generation
