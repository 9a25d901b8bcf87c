#include <algorithm>
#include <functional>
#include <future>
#include <ranges>

#include "cli/difference.h"
#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/quantization.h"
#include "cli/ranks.h"
#include "support/error.h"
#include "support/text.h"
#include "tilefuse/session.h"

namespace tilefuse::cli {
namespace {

// What a plan gave on one rank.
struct Trial {
  const Arguments& arguments;
  const Plan& plan;
  std::vector<Tensor> outputs;
};

Reference reference_for(const Arguments& arguments, const Plan& plan, std::span<const Tensor> inputs,
                        uint64_t seed) {
  ModelOptions options = arguments.compile.model;
  for (const ValueInfo& input : plan.model().inputs) {
    options.keep_inputs.insert(input.name);
    if (input.shape) options.shapes[input.name] = *input.shape;
  }
  for (const auto& [info, tensor] : std::views::zip(plan.inputs(), inputs)) {
    for (const auto& [axis, size] : std::views::zip(info.shape, tensor.shape())) {
      if (!axis.size) options.hints[axis.formula] = size;
    }
  }
  Reference reference(arguments.file, options, seed);

  const auto same_names = [](std::span<const TensorInfo> a, std::span<const TensorInfo> b) {
    return std::ranges::equal(a, b, {}, &TensorInfo::name, &TensorInfo::name);
  };
  if (!same_names(plan.inputs(), reference.inputs()) || !same_names(plan.outputs(), reference.outputs())) {
    fail(ErrorKind::kInvalidArgument, "{} was not compiled from {}: their inputs or outputs differ",
         quote(arguments.plan.string()), quote(arguments.file.string()));
  }
  return reference;
}

void check_tolerance(const Arguments& arguments, double error) {
  const bool is_within = !arguments.tolerance || error <= *arguments.tolerance;
  if (!is_within)
    fail(ErrorKind::kInvalidArgument, "a relative error of {:.2e} is over the tolerance, {}", error,
         *arguments.tolerance);
}

void judge(const Trial& trial, std::span<const Tensor> expected, bool prints) {
  Table table({"output", "type", ">largest error", ">relative error"});
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const Difference difference = measure_difference(trial.outputs[i], expected[i], 0, 0);
    table.add({printable(trial.plan.outputs()[i].name), format_type(trial.outputs[i]),
               fmt::format("{:.2e}", difference.largest), fmt::format("{:.2e}", difference.relative)});
    worst = std::max(worst, difference.relative);
  }
  if (prints) {
    table.print();
    print_worst_layers(trial.plan.model().quantization.layers);
  }
  check_tolerance(trial.arguments, worst);
}

// The model of a tensor-parallel plan is one rank's work, and may take longer than the timeout. So the first
// rank keeps telling the others that it is busy. They get no outputs.
std::vector<Tensor> run_on_first_rank(const Rank& rank, const std::optional<Reference>& reference,
                                      std::span<const Tensor> inputs) {
  std::future<std::vector<Tensor>> outputs;
  if (reference) outputs = std::async(std::launch::async, [&] { return reference->run(inputs); });
  const std::chrono::duration<double> pulse(rank.arguments.communicator.timeout_seconds / 4);
  const auto state = [&] {
    return reference && outputs.wait_for(pulse) != std::future_status::ready ? "busy" : "";
  };
  while (!rank.communicator.all_gather(state()).front().empty()) continue;
  return reference ? outputs.get() : std::vector<Tensor>();
}

// Made-up inputs would say little of a quantized model of text, and a paged plan cannot take them.
bool needs_samples(const Plan& plan) {
  return std::ranges::contains(plan.inputs(), "input_ids", &TensorInfo::name) &&
         (!plan.model().quantization.layers.empty() ||
          std::ranges::contains(plan.inputs(), "block_tables", &TensorInfo::name));
}

bool compares_on_samples(const Arguments& arguments) {
  const bool is_one_run =
      !arguments.inputs.empty() || !arguments.dims.empty() || arguments.ranks || arguments.seed;
  if (is_one_run && !arguments.samples.empty())
    fail(ErrorKind::kInvalidArgument, "--samples does not go with --input, --dim, --ranks or --seed");
  return !arguments.samples.empty() ||
         (!is_one_run && Plan::is_plan_file(arguments.plan) && needs_samples(Plan::load(arguments.plan)));
}

}  // namespace

int compare(const Arguments& arguments) {
  if (compares_on_samples(arguments)) {
    const Plan plan = Plan::load(arguments.plan);
    const auto [source, divergence] =
        tilefuse::compare(arguments.file, plan, arguments.samples, arguments.compile.model);
    print_divergence(divergence, source);
    print_worst_layers(plan.model().quantization.layers);
    check_tolerance(arguments, divergence.relative_error);
    return 0;
  }
  const auto load = [](const Arguments& own) { return Plan::load(own.plan); };
  for_each_rank(arguments, load, [&](const Rank& rank, const Plan& plan) {
    // With one seed, both runs draw the same random numbers.
    const uint64_t seed = arguments.seed.value_or(0);
    SessionOptions options = rank.session_options();
    options.seed = seed;
    // A batch of two shows up rows that leak into each other.
    const std::vector<Tensor> inputs = read_or_make_up_inputs(rank, plan, /*batch=*/2);
    std::optional<Reference> reference;
    if (plan.ranks() == 1 || rank.is_first()) reference = reference_for(rank.arguments, plan, inputs, seed);
    const Trial trial{rank.arguments, plan, Session(plan, options).run(inputs)};
    const std::vector<Tensor> expected = plan.ranks() == 1 && reference
                                             ? reference->run(inputs, rank.communicator)
                                             : run_on_first_rank(rank, reference, inputs);
    if (reference) judge(trial, expected, rank.is_first());
  });
  return 0;
}

}  // namespace tilefuse::cli
