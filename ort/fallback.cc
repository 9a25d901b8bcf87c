#include "ort/fallback.h"

#include <algorithm>
#include <ranges>

namespace tilefuse::ort {
namespace {

std::vector<std::string> names_of(const std::vector<Ort::ConstValueInfo>& values) {
  return std::ranges::to<std::vector>(values | std::views::transform(&Ort::ConstValueInfo::GetName));
}

}  // namespace

Fallback::Fallback(Ort::ConstGraph partition, Ort::ConstNode node, int threads)
    : model_(model_for_host(partition, node)),
      input_names_(names_of(node.GetInputs())),
      output_names_(names_of(node.GetOutputs())),
      threads_(threads) {}

void Fallback::open() {
  // A process has one environment, so this is the application's.
  OrtEnv* shared = nullptr;
  Ort::ThrowOnError(Ort::GetApi().CreateEnv(ORT_LOGGING_LEVEL_WARNING, kProviderName, &shared));
  environment_ = Ort::Env(shared);
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads_)
      .AddConfigEntry("session.intra_op.allow_spinning", "0")
      .DisableCpuMemArena()
      .SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
  session_ = Ort::Session(environment_, model_.data(), model_.size(), options);
}

std::vector<Ort::Value> Fallback::compute(Ort::KernelContext context) {
  std::call_once(is_open_, &Fallback::open, this);
  Ort::IoBinding binding(session_);
  for (const auto [position, name] : std::views::enumerate(input_names_))
    Ort::ThrowOnError(Ort::GetApi().BindInput(binding, name.c_str(), context.GetInput(position)));
  const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (const std::string& name : output_names_) binding.BindOutput(name.c_str(), memory);
  session_.Run(Ort::RunOptions(), binding);
  return binding.GetOutputValues();
}

bool Fallback::run(Ort::KernelContext context) {
  std::vector<Ort::Value> results;
  try {
    results = compute(context);
  } catch (const Ort::Exception&) {
    return false;
  }
  for (const auto [position, result] : std::views::enumerate(results)) {
    Ort::UnownedValue output = context.GetOutput(position, result.GetTensorTypeAndShapeInfo().GetShape());
    std::copy_n(static_cast<const std::byte*>(result.GetTensorRawData()), result.GetTensorSizeInBytes(),
                static_cast<std::byte*>(output.GetTensorMutableRawData()));
  }
  return true;
}

}  // namespace tilefuse::ort
