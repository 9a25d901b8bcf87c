#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

namespace tilefuse::ir {

// The names of the ONNX nodes whose work something does. Copying and merging take constant time, since a
// chain of rewrites passes them on from one node to the next.
class Origins {
 public:
  Origins() = default;
  Origins(std::initializer_list<std::string> names) : Origins(std::vector(names)) {}
  explicit Origins(std::vector<std::string> names);

  bool empty() const { return !root_; }
  void merge(const Origins& more);
  // Each name once, in the order of merging.
  std::vector<std::string> names() const;

 private:
  struct Part;

  std::shared_ptr<const Part> root_;
};

// node 'a', or nodes 'a', 'b'
std::string describe(const Origins& origins);

}  // namespace tilefuse::ir
