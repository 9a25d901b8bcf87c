#include <algorithm>
#include <array>
#include <cmath>

#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/open_plan.h"
#include "cli/outputs.h"
#include "cli/ranks.h"
#include "cli/trace.h"
#include "support/error.h"
#include "support/text.h"
#include "tilefuse/jit.h"

namespace tilefuse::cli {
namespace {

void summarize_outputs(std::span<const TensorInfo> infos, std::span<const Tensor> outputs,
                       const Strings& strings) {
  constexpr size_t kShown = 4;
  Table table({"output", "type", ">min", ">max", ">mean", ">NaN", "first elements"});
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (strings.are_in(infos[i].name)) {
      std::vector<std::string> texts;
      for (const int64_t number : outputs[i].elements<int64_t>()) texts.push_back(strings.text_of(number));
      table.add({printable(infos[i].name), "string" + format_list(outputs[i].shape()), "", "", "", "",
                 quote_list(texts, kShown)});
      continue;
    }
    const Tensor wide = outputs[i].cast(ElementType::kFloat64);
    const std::span<double> values = wide.elements<double>();
    std::string first;
    for (const double value : values.first(std::min(kShown, values.size())))
      first += fmt::format("{:.5g} ", value);

    const size_t nans = std::ranges::remove_if(values, [](double value) { return std::isnan(value); }).size();
    const std::span<double> numbers = values.first(values.size() - nans);
    std::array<std::string, 3> statistics;
    if (!numbers.empty()) {
      const double mean =
          std::ranges::fold_left(numbers, 0.0, std::plus()) / static_cast<double>(numbers.size());
      const auto [low, high] = std::ranges::minmax(numbers);
      statistics = {fmt::format("{:.5g}", low), fmt::format("{:.5g}", high), fmt::format("{:.5g}", mean)};
    }
    table.add({printable(infos[i].name), format_type(outputs[i]), statistics[0], statistics[1], statistics[2],
               nans > 0 ? fmt::to_string(nans) : "", first + (values.size() > kShown ? "..." : "")});
  }
  table.print();
}

// Nothing is written unless every rank has come this far.
void deliver(const Rank& rank, std::span<const TensorInfo> infos, std::span<const Tensor> outputs,
             const Strings& strings) {
  rank.communicator.barrier(fmt::format("the end of its runs (--repeat {})", rank.arguments.repeat));
  if (!rank.writes(rank.given.output)) return;
  rank.arguments.output.empty() ? summarize_outputs(infos, outputs, strings)
                                : write_outputs(rank.arguments, infos, outputs, strings);
}

void run_reference(const Rank& rank) {
  const Arguments& arguments = rank.arguments;
  if (is_meant_as_plan(arguments.file)) {
    fail(ErrorKind::kInvalidArgument, "--reference runs a model, but {} is a plan",
         quote(arguments.file.string()));
  }
  const QuantizeOptions& quantize = arguments.compile.quantize;
  if (!quantize.format.empty() || quantize.activations == Activations::kInt8 ||
      quantize.activations == Activations::kBfloat16) {
    fail(ErrorKind::kInvalidArgument, "--reference runs a model as it is, so it cannot quantize");
  }
  const Reference reference(arguments.file, arguments.compile.model, arguments.seed);
  Strings strings(reference.model());
  check_destinations(rank, reference.outputs(), reference.sources(), strings);
  const std::vector<Tensor> inputs =
      require_all(read_inputs(arguments.inputs, reference.inputs(), strings), reference.inputs());
  std::vector<Tensor> outputs;
  for (int turn = 0; turn < arguments.repeat; ++turn) outputs = reference.run(inputs, rank.communicator);
  deliver(rank, reference.outputs(), outputs, strings);
}

// The plan is compiled for these very inputs, where their sizes decide a rank.
void run_model(const Rank& rank) {
  const Arguments& arguments = rank.arguments;
  SessionOptions options = rank.session_options();
  options.seed = arguments.seed;
  ProgressLine progress;
  JitSession session(arguments.file, progress.showing(arguments.compile), options);
  progress.clear();
  Strings strings(session.model());
  if (const std::optional<Plan> plan = session.plan())
    check_destinations(rank, plan->outputs(), plan->sources(), strings);
  const std::vector<Tensor> inputs =
      require_all(read_inputs(arguments.inputs, session.inputs(), strings), session.inputs());
  std::vector<Tensor> outputs;
  for (int turn = 0; turn < arguments.repeat; ++turn) outputs = session.run(inputs);
  progress.clear();
  const Plan plan = session.plan().value();
  strings.add_known(plan.model());
  check_destinations(rank, plan.outputs(), plan.sources(), strings);
  deliver(rank, plan.outputs(), outputs, strings);
}

void run_plan(const Rank& rank, const Plan& plan) {
  const Arguments& arguments = rank.arguments;
  Strings strings(plan.model());
  check_destinations(rank, plan.outputs(), plan.sources(), strings);
  SessionOptions options = rank.session_options();
  options.seed = arguments.seed;
  Session session(plan, options);
  const std::vector<Tensor> inputs =
      require_all(read_inputs(arguments.inputs, plan.inputs(), strings), plan.inputs());
  require_same_on_all_ranks(rank, plan, inputs);
  // Each run has outputs of its own, since their shapes may depend on its draws.
  for (int turn = 1; turn < arguments.repeat; ++turn) session.run(inputs);
  if (arguments.trace.empty()) return deliver(rank, plan.outputs(), session.run(inputs), strings);
  const std::vector<Tensor> outputs = session.allocate_outputs(inputs);
  run_and_trace(rank, plan, session, inputs, outputs);
  deliver(rank, plan.outputs(), outputs, strings);
}

}  // namespace

int run(const Arguments& arguments) {
  const bool is_alone =
      !arguments.ranks && arguments.compile.tensor_parallel == 1 && !Communicator::is_under_launcher();
  if (arguments.reference) {
    for_each_rank(arguments, run_reference);
  } else if (is_alone && arguments.trace.empty() && !is_meant_as_plan(arguments.file)) {
    for_each_rank(arguments, run_model);
  } else {
    for_each_rank(arguments, open_plan, run_plan);
  }
  return 0;
}

}  // namespace tilefuse::cli
