#include "ir/graph/printer.h"

#include <fmt/format.h>

#include <ranges>
#include <unordered_map>

#include "support/text.h"

namespace tilefuse::ir {

std::string print(const Graph& graph) {
  std::unordered_map<const Value*, size_t> numbers;
  const auto define = [&](const Value* value) {
    const size_t number = numbers.size();
    numbers[value] = number;
    return fmt::format("%{}: {}", number, value->type());
  };
  const auto mention = [&](const Value* value) {
    if (value->rank() == 0 && value->scalar())
      return fmt::format("{:g}", value->constant()->get({}).as_real());
    return value->constant() ? fmt::format("constant {}", value->type())
                             : fmt::format("%{}", numbers.at(value));
  };
  const auto list = [](const Values& values, const auto& describe_one) {
    std::string text;
    for (const Value* value : values) text += (text.empty() ? "" : ", ") + describe_one(value);
    return text;
  };

  const Signature& signature = graph.signature();
  std::string text;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    text += fmt::format("{} = input {}\n", define(graph.inputs()[i]), quote(signature.inputs[i].name));
  }
  for (const Node* node : graph.sorted_nodes()) {
    text += fmt::format("{} = {}", list(node->outputs(), define), node->op());
    if (!node->inputs().empty()) text += " " + list(node->inputs(), mention);
    const std::vector<std::string> names = node->origins.names();
    if (!names.empty()) text += "  # " + quote_list(names, names.size());
    text += '\n';
    for (const Graph& body : node->bodies) {
      const std::string nested = print(body);
      text += "  {\n";
      for (const auto line : std::views::split(nested, '\n')) {
        if (!line.empty()) text += fmt::format("    {}\n", std::string_view(line));
      }
      text += "  }\n";
    }
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    text += fmt::format("output {} = {}\n", quote(signature.outputs[i].name), mention(graph.outputs()[i]));
  }
  return text;
}

}  // namespace tilefuse::ir
