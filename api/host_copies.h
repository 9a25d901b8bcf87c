#pragma once

#include <vector>

#include "runtime/accelerator.h"

namespace tilefuse::api {

// A caller's tensors may lie in a GPU's memory. Where a step on the CPU touches one, a run gets a copy of it.
class HostCopies {
 public:
  HostCopies(const runtime::Shards& shards, const runtime::Device& device, int rank);

  // These point the views of such tensors at their copies.
  void redirect_inputs(std::span<ir::TensorView> views) {
    redirect(views, std::span(ports_).first(input_count_));
  }
  void redirect_outputs(std::span<ir::TensorView> views) {
    redirect(views, std::span(ports_).subspan(input_count_));
  }

  // Before and after each run.
  void fetch() const;
  void deliver() const;

 private:
  struct Port {
    bool is_touched_by_host = false;
    bool is_written = false;
    std::span<std::byte> callers;  // Empty unless it is redirected.
    GrowingBuffer memory;
    std::byte* copy = nullptr;
  };

  void redirect(std::span<ir::TensorView> views, std::span<Port> ports);

  std::unique_ptr<runtime::Accelerator> gpu_;  // Null, and there are no ports, if no copy can be needed.
  size_t input_count_ = 0;
  std::vector<Port> ports_;
};

}  // namespace tilefuse::api
