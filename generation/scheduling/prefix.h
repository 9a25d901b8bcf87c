#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace tilefuse::generation {

// A whole number of blocks of tokens, as a node of a trie. Equal prefixes are one object, so its address
// is a key that, unlike a hash, no other tokens can have. It lives while anything refers to it or extends it.
class Prefix : public std::enable_shared_from_this<Prefix> {
 public:
  Prefix() = default;  // An empty one.
  Prefix(const Prefix&) = delete;
  Prefix& operator=(const Prefix&) = delete;
  ~Prefix();

  std::shared_ptr<Prefix> extended(std::span<const int64_t> block);

 private:
  using Children = std::map<std::vector<int64_t>, Prefix*>;

  std::shared_ptr<Prefix> leave_parent();

  std::shared_ptr<Prefix> parent_;
  Children::iterator place_;  // Among the parent's children.
  Children children_;
};

}  // namespace tilefuse::generation
