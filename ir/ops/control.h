// The ops that decide sizes during a run. Some sizes depend on data, such as the number of hits of NonZero.
// Each gets a symbol, which takes its value from the first result of these ops that has it as the size of an
// axis. The ops have no plain `evaluate`, but a `run` that allocates its results.
#pragma once

#include <functional>

#include "ir/graph/op.h"

namespace tilefuse::ir {

// Gives memory to dense tensors whose types and shapes are set.
using Allocate = std::function<void(std::span<TensorView> tensors)>;

// What such an op is run with, by the interpreter or by a session.
struct Control {
  std::span<const TensorView> inputs;  // Dense.
  Bindings symbols;                    // Those that are bound so far.
  // Runs one of the node's bodies. Each has an input for each of the node's, and symbols of its own.
  std::function<void(size_t body, std::span<const TensorView> inputs, const Allocate& allocate)> call;
  Allocate allocate;  // For the results, once.
};

struct ControlOp {
  Types results;

  [[noreturn]] static void evaluate(const Evaluation& evaluation);
};

// Turns integers into sizes. For each element x of its input it gives an empty tensor of the shape
// [0, max(x, 0), max(-x, 0)], since symbols are never negative. Magnitudes stop at kMaxTensorBytes.
struct Measure : ControlOp {
  static constexpr std::string_view kName = "Measure";
  static constexpr size_t kBodies = 0;

  void fields(this auto& self, const auto& visit) { visit("results", self.results); }
  Types infer(Inference& inference) const;
  static void run(const Control& control);
};

// The outputs of its first body if its first input is true, and else those of its second.
struct If : ControlOp {
  static constexpr std::string_view kName = "If";
  static constexpr size_t kBodies = 2;

  void fields(this auto& self, const auto& visit) { visit("results", self.results); }
  Types infer(Inference& inference) const;
  static void run(const Control& control);
};

//   inputs          most turns   whether to start   carried...   others...
//   body's inputs   the turn     true               carried...   others...
//   body's outputs               whether to go on   carried...   scanned...
//   results                                         carried...   scanned..., stacked along a new first axis
// For the carried values that `appended` lists, the body gives only what they gain along their first axis.
struct Loop : ControlOp {
  static constexpr std::string_view kName = "Loop";
  static constexpr size_t kBodies = 1;
  enum Input : size_t { kTurns, kCondition, kFirstCarried };
  int64_t carried = 0;
  Axes appended = {};

  void fields(this auto& self, const auto& visit) {
    visit("results", self.results);
    visit("carried", self.carried);
    visit_optional(visit, "appended", self.appended);
  }
  Types infer(Inference& inference) const;
  void run(const Control& control) const;
};

// Nothing, unless the op is one of these.
std::optional<size_t> body_count(const Op& op);
inline bool is_control(const Op& op) { return body_count(op).has_value(); }
void run_control(const Op& op, const Control& control);

}  // namespace tilefuse::ir
