#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <utility>

#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/json.h"
#include "cli/open_plan.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

using Place = OperandReport::Place;

std::vector<std::string> symbols_of(const Plan& plan) {
  const Dims all = complete_dims({}, plan.inputs(), 1);
  const auto names = std::views::keys(all);
  return {names.begin(), names.end()};
}

// The report for made-up sizes, unless the model refuses those and the user asked for none.
PlanReport example_report(const Plan& plan, const Arguments& arguments, Dims& used) {
  used = complete_dims(arguments.dims, plan.inputs(), 1);
  try {
    return plan.report(used, arguments.rank);
  } catch (const Error&) {
    if (!arguments.dims.empty()) throw;
    used.clear();
    return plan.report({}, arguments.rank);
  }
}

void print_ports(std::string_view heading, std::span<const TensorInfo> ports) {
  if (ports.empty()) return;
  Table table({std::string(heading), ""});
  for (const TensorInfo& port : ports) table.add({printable(port.name), format_type(port)});
  table.print();
  fmt::println("");
}

constexpr std::array kStateKinds{"paged", "windowed", "recurrent", "written once"};

void print_decoder(const ModelInfo& model, const DecoderInfo& decoder) {
  std::map<std::string_view, int> counts;
  for (const StateInfo& state : decoder.states) ++counts[kStateKinds[std::to_underlying(state.kind)]];
  fmt::print("  decoder: a context of {} tokens", decoder.context);
  for (const auto& [kind, count] : counts) fmt::print("; {} states {}", count, kind);
  if (!decoder.unpaged_reason.empty()) fmt::print("; {}", printable(decoder.unpaged_reason));
  if (!model.files.empty())
    fmt::print("\n  files: {}", printable(fmt::to_string(fmt::join(std::views::keys(model.files), ", "))));
  fmt::println("\n");
}

Json decoder_json(const ModelInfo& model) {
  if (!model.decoder) return nullptr;
  const auto& [vocabulary, context, restart_length, states, unpaged_reason] = *model.decoder;
  Json described = Json::array();
  for (const auto& [input, kind, window] : states)
    described.push_back(
        {{"input", input}, {"kind", kStateKinds[std::to_underlying(kind)]}, {"window", window}});
  return {{"vocabulary", vocabulary},
          {"context", context},
          {"restart_length", restart_length},
          {"states", described},
          {"unpaged_reason", unpaged_reason.empty() ? Json() : Json(unpaged_reason)},
          {"files", std::ranges::to<std::vector>(std::views::keys(model.files))}};
}

void print_table(const Plan& plan, const Arguments& arguments) {
  Dims dims;
  const PlanReport report = example_report(plan, arguments, dims);
  print_ports("inputs", plan.inputs());
  print_ports("outputs", plan.outputs());
  if (const ModelInfo& model = plan.model(); model.decoder) print_decoder(model, *model.decoder);
  if (const auto symbols = symbols_of(plan); !symbols.empty())
    fmt::println("  symbols: {}\n", fmt::join(symbols, ", "));

  Table table({">step", "op", "result", "tile", ">writes", ">weights", "nodes"});
  for (size_t i = 0; i < report.steps.size(); ++i) {
    const StepReport& step = report.steps[i];
    const std::string place = step.parent ? fmt::format("{}.{} > ", *step.parent, step.body) : "";
    table.add({fmt::to_string(i), place + format_op(step), format_type(step.outputs.front().tensor),
               step.tile, step.output_bytes ? format_bytes(*step.output_bytes) : "",
               step.weight_bytes > 0 ? format_bytes(step.weight_bytes) : "", format_nodes(step.nodes)});
    if (!step.attributes.empty()) table.add_note(step.attributes);
  }
  table.print();

  fmt::println("\n  weights: {}{}", format_bytes(report.weight_bytes), arguments.verify ? ", verified" : "");
  if (plan.ranks() > 1) {
    fmt::println("  of which the {} ranks read: {}", plan.ranks(),
                 fmt::join(report.rank_weight_bytes | std::views::transform(format_bytes), ", "));
    fmt::println("  The steps are those of rank {}; --rank changes that.", arguments.rank);
  }
  if (report.arena_bytes) fmt::println("  arena: {}", format_bytes(*report.arena_bytes));
  if (!dims.empty()) fmt::println("  Tiles and bytes are for {}; --dim changes that.", format_dims(dims));
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json to_json(const TensorInfo& info) {
  Json shape = Json::array();
  for (const Axis& axis : info.shape) shape.push_back(axis.size ? Json(*axis.size) : Json(axis.formula));
  return {{"name", info.name}, {"type", name_of(info.type)}, {"shape", shape}};
}

Json to_json(const OperandReport& operand) {
  constexpr std::array kPlaces{"input", "weight", "arena", "output"};
  Json json = to_json(operand.tensor);
  json["place"] = kPlaces.at(static_cast<size_t>(operand.place));
  json["producer"] = or_null(operand.producer);
  return json;
}

template <class T>
Json to_json(const std::vector<T>& items) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(to_json(item));
  return array;
}

Json to_json(const Plan& plan, const PlanReport& report) {
  Json steps = Json::array();
  for (const StepReport& step : report.steps) {
    steps.push_back({{"op", step.op},
                     {"nodes", step.nodes},
                     {"attributes", step.attributes},
                     {"inputs", to_json(step.inputs)},
                     {"outputs", to_json(step.outputs)},
                     {"parent", or_null(step.parent)},
                     {"body", step.body},
                     {"device", step.device},
                     {"tuned", step.is_tuned},
                     {"tile", step.tile},
                     {"inlinable", step.is_inlinable},
                     {"weight_bytes", step.weight_bytes},
                     {"output_bytes", or_null(step.output_bytes)}});
  }
  return {{"inputs", to_json(plan.inputs())},
          {"outputs", to_json(plan.outputs())},
          {"metadata", plan.model().metadata},
          {"strings", plan.model().strings},
          {"decoder", decoder_json(plan.model())},
          {"symbols", symbols_of(plan)},
          {"steps", steps},
          {"arena_bytes", or_null(report.arena_bytes)},
          {"weight_bytes", report.weight_bytes},
          {"ranks", plan.ranks()},
          {"rank_weight_bytes", report.rank_weight_bytes}};
}

// A DOT string that shows each line as it is.
std::string dot_label(std::initializer_list<std::string> lines) {
  std::string label;
  for (const std::string& line : lines) {
    if (!label.empty() && !line.empty()) label += "\\n";
    for (const char c : line)
      label += c == '&' ? "&amp;" : c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  }
  return fmt::format("label=\"{}\"", label);
}

void print_dot(const Plan& plan, const PlanReport& report) {
  fmt::println("digraph plan {{\n  node [shape=box];");
  for (const auto& [prefix, ports] :
       {std::pair{"input", &plan.inputs()}, std::pair{"output", &plan.outputs()}}) {
    for (size_t i = 0; i < ports->size(); ++i) {
      fmt::println("  {}{} [shape=ellipse, {}];", prefix, i,
                   dot_label({printable((*ports)[i].name), format_type((*ports)[i])}));
    }
  }
  for (size_t i = 0; i < report.steps.size(); ++i) {
    const StepReport& step = report.steps[i];
    fmt::println("  step{} [{}];", i,
                 dot_label({fmt::format("{}: {}", i, step.op), step.attributes, format_nodes(step.nodes)}));
    if (step.parent)
      fmt::println("  step{} -> step{} [style=dotted, {}];", *step.parent, i,
                   dot_label({fmt::format("body {}", step.body)}));
    for (const OperandReport& input : step.inputs) {
      if (input.place == Place::kWeight) continue;
      const std::string source =
          input.producer ? fmt::format("step{}", *input.producer) : fmt::format("input{}", input.position);
      fmt::println("  {} -> step{} [{}];", source, i, dot_label({format_type(input.tensor)}));
    }
    for (const OperandReport& output : step.outputs) {
      if (output.place == Place::kOutput) fmt::println("  step{} -> output{};", i, output.position);
    }
  }
  fmt::println("}}");
}

}  // namespace

int inspect(const Arguments& arguments) {
  const Plan plan = open_plan(arguments);
  if (plan.ranks() == 1 && arguments.rank > 0)
    fail(ErrorKind::kInvalidArgument, "--rank is {}, but the plan is not tensor-parallel", arguments.rank);
  if (arguments.json) {
    print_json(to_json(plan, plan.report(arguments.dims, arguments.rank)));
  } else if (arguments.dot) {
    print_dot(plan, plan.report(arguments.dims, arguments.rank));
  } else {
    print_table(plan, arguments);
  }
  return 0;
}

}  // namespace tilefuse::cli
