#pragma once

#include <functional>
#include <initializer_list>
#include <map>

#include "passes/driver/pass.h"

namespace tilefuse::passes {

// One run of a pass, or of a step that makes a new graph.
struct PassRun {
  std::string_view stage;
  std::string_view pass;  // A stage ends with one that has the stage's own name.
  double seconds;
  const ir::Graph& graph;  // As the pass left it.
};

// Runs passes, times them, and checks what they leave.
class PassManager {
 public:
  using Observer = std::function<void(const PassRun&)>;
  // Verifying takes as long as several passes, so only tests do it after each.
  enum class Verify { kEachStage, kEachPass };

  explicit PassManager(ir::Remarks& remarks, Observer observer = {}, Verify verify = Verify::kEachStage)
      : remarks_(remarks), observer_(std::move(observer)), verify_(verify) {}

  ir::Remarks& remarks() const { return remarks_; }

  // For steps that come before `stage`, and see all the graphs at once.
  void enter(std::string_view stage) { stage_ = stage; }
  // Runs `body` on each graph that is nested in `graph`, innermost first, and then on `graph` itself.
  // Verifies each that has changed.
  void stage(std::string_view name, ir::Graph& graph, const std::function<void(ir::Graph&)>& body);
  // Runs the passes in turn, again and again, until none changes the graph.
  void run(ir::Graph& graph, std::initializer_list<Pass> passes);
  // Runs work that is done only once, and that may put another graph in the place of this one.
  void step(std::string_view name, ir::Graph& graph, const std::function<void()>& work);
  // Times a stage that has no passes, such as importing. `graph` is what the observer then sees.
  void whole_stage(std::string_view name, const ir::Graph& graph, const std::function<void()>& work);

 private:
  // Records that `pass` starts now. Gives the revision at which it last started, or nothing if the graph has
  // not changed since.
  std::optional<uint64_t> start(std::string_view pass, const ir::Graph& graph);
  void timed(std::string_view name, const ir::Graph& graph, const std::function<void()>& work);

  ir::Remarks& remarks_;
  Observer observer_;
  Verify verify_;
  std::string_view stage_;
  // By a graph's identity and a pass's name: the revision at which the pass last started on it.
  std::map<std::pair<uint64_t, std::string_view>, uint64_t> revisions_seen_;
};

}  // namespace tilefuse::passes
