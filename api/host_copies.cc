#include "api/host_copies.h"

#include <algorithm>
#include <ranges>

namespace tilefuse::api {

HostCopies::HostCopies(const runtime::Shards& shards, const runtime::Device& device, int rank) {
  const runtime::DiscreteDevice* discrete = runtime::as_discrete(device);
  if (!discrete) return;
  const size_t inputs = shards.front().signature.inputs.size();
  std::vector<Port> ports(inputs + shards.front().outputs.size());
  for (const runtime::Plan& plan : shards) {
    for (auto [port, is_touched] : std::views::zip(ports, runtime::touched_by_host(plan)))
      port.is_touched_by_host |= is_touched;
    for (const size_t input : plan.updated_inputs()) ports[input].is_written = true;
  }
  for (Port& output : std::span(ports).subspan(inputs)) output.is_written = true;
  if (std::ranges::none_of(ports, &Port::is_touched_by_host)) return;
  gpu_ = discrete->open(rank);
  input_count_ = inputs;
  ports_ = std::move(ports);
}

void HostCopies::redirect(std::span<ir::TensorView> views, std::span<Port> ports) {
  for (auto [view, port] : std::views::zip(views, ports)) {
    port.callers = {};
    if (!port.is_touched_by_host || view.count() == 0 || !gpu_->is_device_memory(view.data)) continue;
    const int64_t bytes = ir::bytes_of(view.type, view.count());
    port.copy = port.memory.reserve(bytes);
    port.callers = {std::exchange(view.data, port.copy), static_cast<size_t>(bytes)};
  }
}

void HostCopies::fetch() const {
  for (const Port& port : std::span(ports_).first(input_count_)) {
    if (!port.callers.empty()) gpu_->copy(port.copy, port.callers.data(), std::ssize(port.callers));
  }
}

void HostCopies::deliver() const {
  for (const Port& port : ports_) {
    if (port.is_written && !port.callers.empty())
      gpu_->copy(port.callers.data(), port.copy, std::ssize(port.callers));
  }
}

}  // namespace tilefuse::api
