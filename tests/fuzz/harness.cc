#include "tests/fuzz/harness.h"

#include <cstdio>
#include <cstdlib>
#include <new>

#include "api/bridge.h"
#include "ir/ops/control.h"
#include "tilefuse/session.h"

namespace tilefuse::fuzz {
namespace {

constexpr int64_t kSymbolSize = 3;

// Of a loop in the outermost plan, whose inputs are small numbers.
bool takes_few_turns(const runtime::Plan& plan, const runtime::Step& loop) {
  constexpr int64_t kMostTurns = 8;
  const runtime::Value& turns = plan.values[loop.inputs[ir::Loop::kTurns]];
  if (turns.buffer.kind != runtime::Buffer::Kind::kWeight)
    return turns.buffer.kind == runtime::Buffer::Kind::kInput;
  const runtime::Weight& weight = plan.weights[turns.buffer.index];
  return weight.shape.empty() &&
         ir::TensorView::dense(weight.type, {}, weight.data.bytes.data()).get({}).as_integer() <= kMostTurns;
}

// A valid plan may take any time, and a loop for ever.
bool is_light(const runtime::Plan& plan, bool is_outermost) {
  constexpr double kMostElements = 20'000;
  const std::vector<int64_t> symbols(plan.signature.symbols.size(), kSymbolSize);
  for (const runtime::Value& value : plan.values) {
    double count = 1;
    for (const ir::Size& size : value.type.shape)
      count *= std::max(1.0, static_cast<double>(size.evaluate(symbols)));
    if (count > kMostElements) return false;
  }
  return std::ranges::all_of(plan.steps, [&](const runtime::Step& step) {
    return (!step.op.as<ir::Loop>() || (is_outermost && takes_few_turns(plan, step))) &&
           std::ranges::all_of(step.bodies, std::bind_back(is_light, false));
  });
}

Tensor example_of(const TensorInfo& input) {
  std::vector<int64_t> shape;
  for (const Axis& axis : input.shape) shape.push_back(axis.size.value_or(kSymbolSize));
  const Tensor values(ElementType::kFloat32, shape);
  for (int position = 0; float& value : values.elements<float>()) value = static_cast<float>(++position % 3);
  return values.cast(input.type);
}

}  // namespace

void allowing_refusal(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInternal) throw;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

void exercise(const runtime::Shards& shards) {
  const Plan plan(std::make_shared<const Plan::Impl>(shards, ModelInfo()));
  Dims dims;
  for (const std::string& symbol : shards.front().signature.symbols) dims[symbol] = kSymbolSize;
  allowing_refusal([&] { plan.report(dims); });
  if (shards.size() > 2 || !std::ranges::all_of(shards, std::bind_back(is_light, true))) return;
  std::vector<Tensor> inputs;
  std::ranges::transform(plan.inputs(), std::back_inserter(inputs), example_of);
  Session(plan, {.threads = 1}).run(inputs);
}

}  // namespace tilefuse::fuzz

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  tilefuse::fuzz::allowing_refusal([&] { tilefuse::fuzz::try_input({data, size}); });
  return 0;
}

// Large requests fail as they would on a small machine. The sanitizer's own operator new cannot.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=64:detect_container_overflow=0:alloc_dealloc_"
         "mismatch=0";
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

void* operator new(size_t size) {
  if (void* memory = std::malloc(std::max<size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
