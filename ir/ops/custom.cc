#include "ir/ops/custom.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "support/error.h"
#include "support/forks.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

struct Definitions {
  ForkSafeMutex mutex;
  std::map<std::string, CustomDefinition, std::less<>> by_name;
};

// Never destroyed: other threads may be running them at exit.
Definitions& definitions() {
  static auto* const all = new Definitions;
  return *all;
}

}  // namespace

void define_custom(const std::string& name, CustomDefinition definition) {
  const std::scoped_lock lock(definitions().mutex);
  if (!definitions().by_name.emplace(name, std::move(definition)).second)
    fail(ErrorKind::kInvalidArgument, "the operator {} is registered already", quote(name));
}

const CustomDefinition* find_custom(std::string_view name) {
  const std::scoped_lock lock(definitions().mutex);
  const auto found = definitions().by_name.find(name);
  return found == definitions().by_name.end() ? nullptr : &found->second;
}

const CustomDefinition& Custom::definition() const {
  if (const CustomDefinition* found = find_custom(name)) return *found;
  if (plugin.empty())
    fail(ErrorKind::kUnsupported, "it needs the operator {}, which the program must register", quote(name));
  fail(ErrorKind::kUnsupported, "it needs the operator {}; load the plugin {} first", quote(name),
       quote(plugin));
}

Types Custom::infer(Inference& inference) const {
  const CustomDefinition& custom = definition();
  for (const auto& [key, value] : arguments) {
    const auto declared = std::ranges::find(custom.defaults, key, &Attribute::name);
    if (declared == custom.defaults.end() || declared->value.index() != value.index())
      fail(ErrorKind::kUnsupported, "the operator {} has no such attribute as {}", quote(name), quote(key));
  }
  Types outputs = custom.infer(inference, arguments);
  if (outputs.empty()) fail(ErrorKind::kInvalidModel, "its shape rule gives no outputs");
  return outputs;
}

void Custom::evaluate(const Evaluation& evaluation) const {
  if (std::ranges::all_of(evaluation.outputs, [](const TensorView& output) { return output.count() == 0; }))
    return;
  std::vector<Tensor> memory;
  const auto allocate_like = [&](const TensorView& view) -> TensorView {
    return memory.emplace_back(Tensor::allocate(view.type, view.shape));
  };
  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;
  for (const TensorView& input : evaluation.inputs)
    copy_elements(input, inputs.emplace_back(allocate_like(input)));
  std::ranges::transform(evaluation.outputs, std::back_inserter(outputs), allocate_like);

  const std::unique_ptr<CustomKernel> kernel = make_kernel();
  const int64_t tiles = kernel->bind({inputs, outputs});
  for (int64_t tile = 0; tile < tiles; ++tile) kernel->run(tile);
  for (const auto [from, to] : std::views::zip(outputs, evaluation.outputs)) copy_elements(from, to);
}

}  // namespace tilefuse::ir
