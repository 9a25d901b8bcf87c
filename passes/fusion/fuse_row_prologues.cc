// A decoder's step is so short for one token that starting it costs as much as running it. So the work that
// makes a matmul's rows joins the phase in which the matmul rounds them.
#include <algorithm>

#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

struct Prologue {
  ir::RowPrologue op;
  ir::Values inputs;  // The rows, and then the side inputs.
};

// The rows may be any input that has the result's type.
std::optional<Prologue> of_elementwise(const ir::Node& node) {
  const std::optional<ir::Program> program = ir::program_of(node.op(), ir::types_of(node.inputs()));
  const auto rows = std::ranges::find(node.inputs(), node.output()->type(), &ir::Value::type);
  if (!program || rows == node.inputs().end()) return std::nullopt;
  Prologue prologue{.inputs = node.inputs()};
  const auto first = rows - node.inputs().begin();
  std::swap(prologue.inputs[0], prologue.inputs[first]);
  std::vector<ir::Register> arguments;
  for (int position = 0; const ir::Value* input : prologue.inputs)
    arguments.push_back(prologue.op.program.input(position++, input->element()));
  std::swap(arguments[0], arguments[first]);
  prologue.op.program.splice(*program, arguments);
  return prologue;
}

std::optional<Prologue> as_prologue(const ir::Node& node) {
  const auto* norm = node.op().as<ir::Normalize>();
  std::optional<Prologue> prologue =
      norm ? Prologue{{true, norm->centered, norm->epsilon, norm->epilogue}, node.inputs()}
           : of_elementwise(node);
  if (!prologue) return std::nullopt;
  const ir::Types types = ir::types_of(prologue->inputs);
  prologue->op.side_count = std::ssize(types) - 1;
  const bool suits = prologue->op.program.fits_float_lanes() &&
                     prologue->op.keeps_type(types[0], std::span(types).subspan(1));
  return suits ? prologue : std::nullopt;
}

}  // namespace

bool fuse_row_prologues(PassContext& context) {
  const Pattern rows = one_of({op<ir::Normalize>({}), op<ir::Map>({}), op<ir::Elementwise>({})});
  const Pattern product = op<ir::MatMul>({rows}, [](const ir::MatMul& op, const ir::Node& node) {
    return op.prologue.empty() && op.suits_prologue(ir::types_of(node.inputs()));
  });
  const auto rewrite = [=](Match& m) {
    const std::optional<Prologue> prologue = as_prologue(*m[rows]->producer());
    if (!prologue) return m.decline("it changes the type or the shape of the rows");
    ir::MatMul fused = *m.root()->producer_as<ir::MatMul>();
    ir::Values inputs = m.root()->producer()->inputs();
    if (std::ranges::count(inputs, m[rows]) > 1) return m.decline("the matmul reads the rows twice");
    inputs[0] = prologue->inputs[0];
    inputs.insert(inputs.begin() + static_cast<ptrdiff_t>(fused.operand_count()),
                  prologue->inputs.begin() + 1, prologue->inputs.end());
    fused.prologue = prologue->op;
    return m.add(fused, inputs);
  };
  return apply_rules(context, std::array{Rule{product, rewrite, "MatMul prologue"}});
}

}  // namespace tilefuse::passes
