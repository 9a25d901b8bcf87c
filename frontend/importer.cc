#include "frontend/importer.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "frontend/boundary.h"
#include "frontend/onnx/model.h"
#include "frontend/operators/registry.h"
#include "frontend/random_keys.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

// Functions that call each other can expand without end, or exponentially.
constexpr int kMaxCallDepth = 64;
constexpr int kMaxGraphDepth = 32;
constexpr int64_t kMaxNodes = 2'000'000;

std::string name_of(const OperatorId& op) { return op.domain.empty() ? op.type : op.domain + "." + op.type; }

// A user's operator comes first, so that a release which adds one of that name changes nothing for them.
OperatorImporter importer_of(const OperatorId& op) {
  if (OperatorImporter custom = custom_operator(name_of(op))) return custom;
  const OperatorImporter* built_in = find_operator(name_of(op));
  return built_in ? *built_in : nullptr;
}

// The nodes that a body's outputs depend on, each after its inputs, whatever their order in the file.
std::vector<const OnnxNode*> needed_nodes(const OnnxBody& body) {
  std::unordered_map<std::string_view, const OnnxNode*> producers;
  for (const OnnxNode& node : body.nodes) {
    for (const std::string& output : node.outputs) {
      if (!output.empty() && !producers.emplace(output, &node).second) {
        fail(ErrorKind::kInvalidModel, "the value {} is defined twice", quote(output));
      }
    }
  }

  std::vector<const OnnxNode*> order;
  std::unordered_map<const OnnxNode*, bool> is_finished;
  std::vector<std::pair<const OnnxNode*, size_t>> stack;
  const auto enter = [&](const std::string& value) {
    const auto producer = producers.find(value);
    if (producer == producers.end()) return;
    const auto [state, is_new] = is_finished.emplace(producer->second, false);
    if (is_new) {
      stack.emplace_back(producer->second, 0);
    } else if (!state->second) {
      fail(ErrorKind::kInvalidModel, "the graph has a cycle through node {} and the value {}",
           quote(producer->second->name), quote(value));
    }
  };
  const auto add_producers_of = [&](const std::string& value) {
    for (enter(value); !stack.empty();) {
      auto& [node, next_input] = stack.back();
      if (next_input < node->reads.size()) {
        enter(node->reads[next_input++]);
      } else {
        is_finished[node] = true;
        order.push_back(node);
        stack.pop_back();
      }
    }
  };
  std::ranges::for_each(body.outputs, add_producers_of);

  // Once more, to keep to the file's order where that is sound: ranks pair their collectives by it.
  std::vector<const OnnxNode*> needed = std::exchange(order, {});
  std::ranges::sort(needed);
  is_finished.clear();
  for (const OnnxNode* node : needed) std::ranges::for_each(node->outputs, add_producers_of);
  return order;
}

// The names that one body can see: a graph's, or those of one call of a function.
struct Scope {
  ir::Graph& graph;
  const OnnxBody& body;
  // A value that could not be imported has no entry here.
  std::unordered_map<std::string, OnnxValue> values;
  std::set<std::string> unsupported;
  OnnxAttributes arguments;
  std::string prefix;  // For the names of nodes.
  std::optional<int64_t> opset;
  int depth = 0;
  std::string path = {};  // For the names of symbols.
};

class Importer {
 public:
  Importer(const OnnxModel& model, const ImportOptions& options, ImportState& state)
      : model_(model), options_(options), state_(state), boundary_(graph_, options, state) {}

  ir::Graph run() {
    if (model_.body.outputs.empty()) fail(ErrorKind::kInvalidModel, "it has no outputs");
    if (expanded_size(model_.body, 0) > kMaxNodes) refuse_size();
    Scope scope{.graph = graph_, .body = model_.body, .opset = model_.body.opset};
    boundary_.declare(model_);
    for (const OnnxValueInfo& input : model_.inputs) {
      if (boundary_.takes(model_, input)) import_input(input, scope);
    }
    state_.main_graph = &graph_;
    try {
      const std::optional<OnnxValues> outputs = import_body(scope);
      if (!outputs || !refusals_.empty()) refuse();
      state_.doubt.clear();
      boundary_.check_options(model_);
      boundary_.add_outputs(model_.outputs, *outputs);
    } catch (const ProbeEnd&) {
      state_.doubt.clear();
      state_.is_probe = true;
      // The nodes that bind symbols stay without being read.
      graph_.add_output("nothing", graph_.add_constant(ir::Tensor::of_integers({})));
    }
    if (state_.collective_count > 0 && !graph_.controls().empty()) {
      fail(ErrorKind::kUnsupported,
           "it has all-reduces, which do not go with the nested graph or run-time size of {}",
           ir::describe(graph_.controls().front()->origins));
    }
    graph_.erase_dead_code();
    make_random_keys_unique(graph_);
    return std::move(graph_);
  }

 private:
  // Runs `body`. What it does not support is noted, and the import goes on to find the rest.
  template <class Body>
  bool attempt(const std::string& subject, const std::string& where, const Body& body) {
    try {
      body();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported)
        fail(error.kind(), "{} ({}): {}", where, subject, error.what());
      refusals_[fmt::format("{}: {}", subject, error.what())].push_back(where);
      return false;
    }
  }

  [[noreturn]] void refuse() const {
    std::string list;
    for (const auto& [reason, places] : refusals_) {
      const std::string more = places.size() > 1 ? fmt::format(" and {} more", places.size() - 1) : "";
      list += fmt::format("\n  {} ({}{})", reason, places.front(), more);
    }
    if (!searched_nodes_.empty()) {
      list += "\nAs a plugin in ONNX Runtime, tilefuse leaves such operators to its host, and runs the rest.";
    }
    const auto is_taken = [&](const OnnxValueInfo& input) { return boundary_.takes(model_, input); };
    const bool lacks_a_type =
        std::ranges::count_if(model_.inputs, is_taken) > std::ssize(state_.model.inputs);
    if (lacks_a_type || !searched_nodes_.empty()) state_.doubt.clear();  // No shape would cure those.
    fail(ErrorKind::kUnsupported, "it uses what tilefuse does not support:{}", list);
  }

  [[noreturn]] static void refuse_size() {
    fail(ErrorKind::kUnsupported, "it expands to over {} nodes", kMaxNodes);
  }

  // With every call inlined, up to just past the limit. Counting is far quicker than importing so many.
  int64_t expanded_size(const OnnxBody& body, int depth) {
    const auto [entry, is_new] = expanded_sizes_.try_emplace(&body, 0);
    if (!is_new || depth > kMaxCallDepth || model_.functions.empty()) return entry->second;
    int64_t size = 0;
    for (const OnnxNode* node : needed_nodes(body)) {
      const auto function = model_.functions.find(node->op);
      size += 1 + (function == model_.functions.end() ? 0 : expanded_size(function->second.body, depth + 1));
    }
    return entry->second = std::min(size, kMaxNodes + 1);
  }

  void import_input(const OnnxValueInfo& input, Scope& scope) {
    const bool imported = attempt("its type", "input " + quote(input.name), [&] {
      if (scope.values.contains(input.name)) fail(ErrorKind::kInvalidModel, "the input is listed twice");
      const auto fixed = options_.fixed_inputs.find(input.name);
      scope.values[input.name] = fixed != options_.fixed_inputs.end() ? graph_.add_constant(fixed->second)
                                                                      : boundary_.add_input(input);
    });
    if (!imported) scope.unsupported.insert(input.name);
  }

  OnnxValue import_initializer(const std::string& name,
                               const std::variant<StoredTensor, StringTensor>& stored, ir::Graph& graph) {
    if (const auto given = options_.initializers.find(name); given != options_.initializers.end())
      return graph.add_constant(given->second);
    if (const auto* tensor = std::get_if<StoredTensor>(&stored)) return graph.add_constant((*tensor)());
    return NodeView(graph, "", 0, {}, {}, {}, state_).text(std::get<StringTensor>(stored));
  }

  // The named values, or nothing if one of them could not be imported.
  std::optional<OnnxValues> look_up(const std::vector<std::string>& names, Scope& scope,
                                    const std::string& reader) {
    OnnxValues values;
    for (const std::string& name : names) {
      const bool is_new = !name.empty() && !scope.values.contains(name) && !scope.unsupported.contains(name);
      if (is_new) {
        const auto stored = scope.body.initializers.find(name);
        if (stored == scope.body.initializers.end()) {
          fail(ErrorKind::kInvalidModel, "{} reads {}, which nothing defines", reader, quote(name));
        }
        const auto decode = [&] {
          scope.values[name] = import_initializer(name, stored->second, scope.graph);
        };
        if (!attempt("an initializer", quote(name), decode)) scope.unsupported.insert(name);
      }
      if (!scope.unsupported.contains(name))
        values.push_back(name.empty() ? OnnxValue() : scope.values[name]);
    }
    return values.size() == names.size() ? std::optional(values) : std::nullopt;
  }

  std::optional<OnnxValues> import_body(Scope& scope) {
    const OnnxBody& body = scope.body;
    if (scope.opset && (*scope.opset < kOldestOpset || *scope.opset > kNewestOpset)) {
      fail(ErrorKind::kUnsupported, "it uses opset {}; opsets {} to {} are supported", *scope.opset,
           kOldestOpset, kNewestOpset);
    }
    for (const OnnxNode* node : needed_nodes(body)) {
      if (++node_count_ > kMaxNodes) refuse_size();
      const OnnxValues results = import_node(*node, scope);
      for (size_t i = 0; i < node->outputs.size(); ++i) {
        const std::string& name = node->outputs[i];
        if (name.empty()) continue;
        if (i >= results.size()) {
          scope.unsupported.insert(name);
        } else if (!scope.values.emplace(name, results[i]).second || body.initializers.contains(name)) {
          fail(ErrorKind::kInvalidModel, "the value {} is defined twice", quote(name));
        }
      }
    }
    return look_up(body.outputs, scope, "an output");
  }

  static OnnxAttributes bind_attributes(const OnnxNode& node, const Scope& scope) {
    OnnxAttributes bound;
    for (const auto& [name, value] : node.attributes) {
      const auto* reference = std::get_if<AttributeReference>(&value);
      if (!reference) {
        bound[name] = value;
      } else if (const auto argument = scope.arguments.find(reference->name);
                 argument != scope.arguments.end()) {
        bound[name] = argument->second;
      }
    }
    return bound;
  }

  OnnxAttributes bind_graphs(const std::string& node, OnnxAttributes attributes, Scope& scope) {
    for (auto& [name, attribute] : attributes) {
      const auto* stored = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute);
      if (!stored) continue;
      const std::optional<OnnxValues> captures = look_up((*stored)->captures, scope, "a nested graph");
      if (!captures) fail(ErrorKind::kUnsupported, "its graph reads what is not supported");
      attribute = Subgraph{*captures,
                           std::bind_front(&Importer::import_graph, this, *stored,
                                           fmt::format("{}{}.{}/", scope.path, node, name), std::cref(scope)),
                           (*stored)->inputs, (*stored)->outputs};
    }
    return attributes;
  }

  OnnxValues import_graph(const std::shared_ptr<const OnnxGraph>& source, const std::string& path,
                          const Scope& outer, ir::Graph& graph, const OnnxValues& inputs,
                          const OnnxValues& captures) {
    if (outer.depth >= kMaxGraphDepth)
      fail(ErrorKind::kUnsupported, "graphs and calls nest over {} deep", kMaxGraphDepth);
    if (inputs.size() != source->inputs.size())
      fail(ErrorKind::kInvalidModel, "its graph has {} inputs, not {}", source->inputs.size(), inputs.size());
    Scope scope{graph,       source->body,    {},  {}, outer.arguments, outer.prefix,
                outer.opset, outer.depth + 1, path};
    for (const auto [input, value] : std::views::zip(source->inputs, inputs))
      scope.values[input.name] = value;
    for (const auto [name, value] : std::views::zip(source->captures, captures)) scope.values[name] = value;
    const std::optional<OnnxValues> outputs = import_body(scope);
    if (!outputs) fail(ErrorKind::kUnsupported, "its graph holds what is not supported");
    if (std::ranges::any_of(*outputs, is_omitted))
      fail(ErrorKind::kInvalidModel, "an output of its graph has no value");
    return *outputs;
  }

  // All that can be told of a node without its inputs.
  void note_unknown_operators(const OnnxNode& node, const std::string& prefix) {
    std::vector<const OnnxBody*> bodies;
    for (const OnnxAttribute& attribute : std::views::values(node.attributes)) {
      if (const auto* graph = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute))
        bodies.push_back(&(*graph)->body);
    }
    if (const auto function = model_.functions.find(node.op); function != model_.functions.end()) {
      if (searched_functions_.size() < kMaxCallDepth && searched_functions_.insert(node.op).second)
        bodies.push_back(&function->second.body);
    } else if (!importer_of(node.op)) {
      if (searched_nodes_.insert(&node).second)
        refusals_[printable(name_of(node.op)) + ": unknown or unsupported operator"].push_back(
            "node " + quote(prefix + node.name));
    }
    for (const OnnxBody* body : bodies) {
      for (const OnnxNode* inner : needed_nodes(*body)) note_unknown_operators(*inner, prefix);
    }
  }

  // Gives no results if the node, or something that it reads, is unsupported.
  OnnxValues import_node(const OnnxNode& node, Scope& scope) {
    const std::string name = scope.prefix + node.name;
    const std::string where = "node " + quote(name);
    std::optional<OnnxValues> inputs = look_up(node.reads, scope, where);
    const auto function = model_.functions.find(node.op);
    const OperatorImporter importer = importer_of(node.op);
    if (!inputs || (!importer && function == model_.functions.end())) {
      note_unknown_operators(node, scope.prefix);
      return {};
    }
    inputs->resize(node.inputs.size());
    if (function != model_.functions.end()) return import_call(function->second, node, *inputs, scope);

    OnnxValues results;
    attempt(printable(name_of(node.op)), where, [&] {
      if (!scope.opset && node.op.domain.empty())
        fail(ErrorKind::kInvalidModel, "the model does not say which ONNX opset it uses");
      std::vector<bool> named_outputs;
      for (const std::string& output : node.outputs) named_outputs.push_back(!output.empty());
      state_.graph_path = scope.path;
      NodeView view(scope.graph, name, scope.opset.value_or(0), *inputs,
                    bind_graphs(name, bind_attributes(node, scope), scope), std::move(named_outputs), state_);
      const bool has_text = std::ranges::any_of(
          *inputs, [](const OnnxValue& input) { return std::holds_alternative<Text>(input); });
      OnnxValues values = (has_text ? on_text(name_of(node.op), importer) : importer)(view).values;
      view.refuse_leftovers();
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (!node.outputs[i].empty() && (i >= values.size() || is_omitted(values[i])))
          fail(ErrorKind::kUnsupported, "output {} is not supported", i);
      }
      results = std::move(values);
    });
    if (results.empty()) note_unknown_operators(node, scope.prefix);
    return results;
  }

  OnnxValues import_call(const OnnxFunction& function, const OnnxNode& call, const OnnxValues& inputs,
                         const Scope& caller) {
    if (caller.depth == kMaxCallDepth) {
      fail(ErrorKind::kInvalidModel, "the function {} calls itself, or calls nest over {} deep",
           quote(call.op.type), kMaxCallDepth);
    }
    if (inputs.size() > function.inputs.size() || call.outputs.size() > function.body.outputs.size()) {
      fail(ErrorKind::kInvalidModel, "node {} has more inputs or outputs than the function {}",
           quote(caller.prefix + call.name), quote(call.op.type));
    }
    Scope scope{.graph = caller.graph,
                .body = function.body,
                .arguments = bind_attributes(call, caller),
                .prefix = caller.prefix + call.name + "/",
                .opset = function.body.opset ? function.body.opset : caller.opset,
                .depth = caller.depth + 1,
                .path = caller.path};
    scope.arguments.insert(function.defaults.begin(), function.defaults.end());
    for (size_t i = 0; i < function.inputs.size(); ++i) {
      scope.values[function.inputs[i]] = i < inputs.size() ? inputs[i] : OnnxValue();
    }
    return import_body(scope).value_or(OnnxValues());
  }

  const OnnxModel& model_;
  const ImportOptions& options_;
  ImportState& state_;
  ir::Graph graph_;
  Boundary boundary_;
  std::map<std::string, std::vector<std::string>> refusals_;  // From each reason to where it applies.
  std::set<OperatorId> searched_functions_;
  std::set<const OnnxNode*> searched_nodes_;
  std::map<const OnnxBody*, int64_t> expanded_sizes_;
  int64_t node_count_ = 0;
};

}  // namespace

ir::Graph import_model(const ModelSource& source, const ImportOptions& options, ImportState& state) {
  try {
    return Importer(read_model(source), options, state).run();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}{}", source.name, error.what(),
         state.doubt.empty() ? "" : "\nPossibly because " + state.doubt + ".");
  }
}

}  // namespace tilefuse::frontend
