#include <algorithm>

#include "cli/difference.h"
#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/ranks.h"
#include "support/error.h"
#include "support/text.h"
#include "tilefuse/session.h"

namespace tilefuse::cli {
namespace {

void compare_on(const Rank& rank, const Plan& plan) {
  const Arguments& arguments = rank.arguments;
  ModelOptions options;
  for (const TensorInfo& input : plan.inputs()) options.keep_inputs.insert(input.name);
  const Reference reference(arguments.file, options);

  const auto same_names = [](std::span<const TensorInfo> a, std::span<const TensorInfo> b) {
    return std::ranges::equal(a, b, {}, &TensorInfo::name, &TensorInfo::name);
  };
  if (!same_names(plan.inputs(), reference.inputs()) || !same_names(plan.outputs(), reference.outputs())) {
    fail(ErrorKind::kInvalidArgument, "{} was not compiled from {}: their inputs or outputs differ",
         quote(arguments.plan.string()), quote(arguments.file.string()));
  }

  // A batch of two shows up rows that leak into each other.
  const std::vector<Tensor> inputs = read_or_make_up_inputs(rank, plan.inputs(), /*batch=*/2);
  const std::vector<Tensor> actual = Session(plan, rank.session_options()).run(inputs);
  // The ranks of a tensor-parallel plan all give the same, and its model is one rank's work.
  const bool is_sharded = plan.ranks() > 1;
  if (is_sharded && !rank.is_first()) return;
  const std::vector<Tensor> expected =
      is_sharded ? reference.run(inputs) : reference.run(inputs, rank.communicator);

  Table table({"output", "type", ">largest error", ">relative error"});
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const Difference difference = measure_difference(actual[i], expected[i], 0, 0);
    table.add({printable(plan.outputs()[i].name), format_type(actual[i]),
               fmt::format("{:.2e}", difference.largest), fmt::format("{:.2e}", difference.relative)});
    worst = std::max(worst, difference.relative);
  }
  if (rank.is_first()) table.print();
  if (arguments.tolerance && worst > *arguments.tolerance) {
    fail(ErrorKind::kInvalidArgument, "a relative error of {:.2e} is over the tolerance, {}", worst,
         *arguments.tolerance);
  }
}

}  // namespace

int compare(const Arguments& arguments) {
  for_each_rank(arguments, [](const Arguments& own) { return Plan::load(own.plan); }, compare_on);
  return 0;
}

}  // namespace tilefuse::cli
