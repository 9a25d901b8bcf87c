#include "ort/partitions.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <ranges>

#include "ort/agreement.h"
#include "ort/profit.h"
#include "support/node_patterns.h"

namespace tilefuse::ort {
namespace {

class Partitioner {
 public:
  Partitioner(Ort::ConstGraph graph, const FirmInputs& firm, const Options& options,
              const Ort::Logger& logger)
      : graph_(graph),
        nodes_(graph.GetNodes()),
        firm_(firm),
        options_(options),
        logger_(logger),
        cache_(options, logger) {}

  std::vector<Partition> run() {
    leave_what_is_known();
    std::vector<Partition> partitions;
    // Leaving a node changes no earlier turn, so nothing that has been compiled is compiled again.
    for (std::vector<Nodes> turns = own_turns(); partitions.size() < turns.size();) {
      Partition partition{worthwhile_part(turns[partitions.size()])};
      const std::optional<std::string> refusal = partition.nodes.empty() ? std::nullopt : compile(partition);
      if (!refusal) {
        partitions.push_back(std::move(partition));
        continue;
      }
      leave_culprits(partition.nodes, *refusal);
      turns = own_turns();
    }
    std::erase_if(partitions, [](const Partition& partition) { return partition.nodes.empty(); });
    return partitions;
  }

 private:
  void note(Ort::ConstNode node, std::string_view reason) const {
    log(logger_, fmt::format("leaves {} '{}': {}", node.GetOperatorType(), node.GetName(), reason));
  }

  void leave(Ort::ConstNode node, std::string_view reason) {
    note(node, reason);
    left_.insert(node.GetId());
  }

  void leave_what_is_known() {
    const std::set<size_t> extremes = extremes_with_hidden_nan(nodes_);
    for (const Ort::ConstNode& node : nodes_) {
      std::optional<std::string_view> reason = disagreement_on(node);
      if (!node.GetEpName().empty()) reason = "another provider has taken it";
      if (extremes.contains(node.GetId()))
        reason = "the host treats NaN in its own way, and a later node would hide that";
      if (!reason && !options_.takes_all) reason = slowness_of(node);
      if (reason) leave(node, *reason);
    }
  }

  // The host and tilefuse take turns, and each node goes in the earliest turn of its side that its inputs
  // allow. No path can then leave a turn and come back to it.
  std::vector<Nodes> own_turns() const {
    std::map<std::string, size_t> turn_of_value;
    std::vector<Nodes> turns;
    for (const Ort::ConstNode& node : nodes_) {
      size_t turn = 0;
      for (const auto& inputs : {node.GetInputs(), node.GetImplicitInputs()}) {
        for (const Ort::ConstValueInfo& input : present(inputs))
          turn = std::max(turn, turn_of_value[input.GetName()]);
      }
      const bool is_own = !left_.contains(node.GetId());
      if (is_own != (turn % 2 == 1)) ++turn;
      turns.resize(std::max(turns.size(), (turn + 1) / 2));
      if (is_own) turns[turn / 2].push_back(node);
      for (const Ort::ConstValueInfo& output : present(node.GetOutputs()))
        turn_of_value[output.GetName()] = turn;
    }
    return turns;
  }

  Nodes worthwhile_part(const Nodes& turn) const {
    if (options_.takes_all || turn.size() == nodes_.size()) return turn;
    Nodes kept = worth_taking(turn);
    for (auto next = kept.begin(); const Ort::ConstNode& node : turn) {
      if (next != kept.end() && next->GetId() == node.GetId()) {
        ++next;
      } else {
        note(node, "it is too light to be worth taking from among the host's nodes");
      }
    }
    return kept;
  }

  // Calls `use` with the nodes as a model that has only the firm sizes and, if that is refused, as one that
  // also has those that are hints. Gives the last refusal, if both are.
  std::optional<std::string> try_both_models(const Nodes& nodes,
                                             const std::function<void(const Submodel&)>& use) const {
    std::string refusal;
    for (const FirmInputs* firm : std::array<const FirmInputs*, 2>{&firm_, nullptr}) {
      try {
        use(Submodel::of(graph_, nodes, firm));
        return std::nullopt;
      } catch (const Error& error) {
        refusal = error.what();
      } catch (const Ort::Exception& error) {
        refusal = error.what();
      }
    }
    return refusal;
  }

  // The importer says what tilefuse supports, so this cannot fall out of step with it.
  std::optional<std::string> compile(Partition& partition) const {
    CompileOptions options = options_.compile;
    std::erase_if(options.quantize.exclude, [&](const std::string& pattern) {
      return std::ranges::none_of(partition.nodes,
                                  [&](Ort::ConstNode node) { return names(pattern, node.GetName()); });
    });
    bool is_imported = false;
    options.on_pass = [&](const PassReport&) { is_imported = true; };  // Importing is the first.
    return try_both_models(partition.nodes, [&](const Submodel& model) {
      const std::string key = cache_.key_of(model);
      partition.plan = cache_.find(key);
      if (partition.plan) return;
      log(logger_, fmt::format("compiles {} nodes", partition.nodes.size()));
      options.model = model.options;
      try {
        partition.plan = cache_.add(key, tilefuse::compile(model.bytes(), options));
      } catch (const Error&) {
        if (!is_imported) throw;
        partition.failure = std::current_exception();
      }
    });
  }

  // Those that tilefuse refuses on their own or, if there is none, all of them.
  void leave_culprits(const Nodes& nodes, const std::string& refusal) {
    const size_t known = left_.size();
    const auto import = [](const Submodel& model) { const Reference trial(model.bytes(), model.options); };
    for (const Ort::ConstNode& node : nodes) {
      if (const std::optional<std::string> own = try_both_models({node}, import)) leave(node, *own);
    }
    if (left_.size() > known) return;
    for (const Ort::ConstNode& node : nodes) leave(node, refusal);
  }

  Ort::ConstGraph graph_;
  Nodes nodes_;  // Each after its inputs.
  const FirmInputs& firm_;
  const Options& options_;
  const Ort::Logger& logger_;
  PlanCache cache_;
  std::set<size_t> left_;  // The ids of the host's nodes.
};

}  // namespace

std::vector<Partition> find_partitions(Ort::ConstGraph graph, const FirmInputs& firm, const Options& options,
                                       const Ort::Logger& logger) {
  return Partitioner(graph, firm, options, logger).run();
}

}  // namespace tilefuse::ort
