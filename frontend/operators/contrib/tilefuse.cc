// The domain ai.tilefuse, which docs/operators.md, docs/quantization.md and docs/ranks.md specify.
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/registry.h"
#include "ir/ops/collective.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

constexpr int64_t kNzRows = 16;

// The input, read as whichever of `formats` the attribute names.
Value* in_format(NodeView& node, size_t position, std::string_view attribute,
                 const std::map<std::string, ElementType>& formats) {
  const std::string name = node.optional_attribute<std::string>(attribute).value_or("");
  if (name.empty()) return node.input(position);
  const auto format = formats.find(name);
  if (format == formats.end()) fail(ErrorKind::kUnsupported, "there is no {} {}", attribute, quote(name));
  require_type(node.input(position), fmt::format("input with a {}", attribute), {ElementType::kUint8});
  return node.add(ir::Reinterpret{format->second}, {node.input(position)});
}

Results dequantize_blocks(NodeView& node) {
  using enum ElementType;
  Value* codes = in_format(node, 0, "format", {{"hifloat8", kHifloat8}, {"float4e2m1x2", kFloat4E2m1}});
  Value* scale = in_format(node, 1, "scale_format", {{"e8m0", kFloat8E8m0}});
  ir::Axes block = node.optional_attribute<ir::Axes>("block").value_or(ir::Axes());
  if (block.size() > codes->rank() || std::ranges::any_of(block, [](int64_t extent) { return extent < 0; }))
    fail(ErrorKind::kInvalidModel, "its block {} does not suit {}", format_list(block), codes->type());
  block.insert(block.begin(), codes->rank() - block.size(), kBroadcast);
  const ElementType to = type_attribute(node, "to").value_or(kFloat32);
  if (!ir::is_float32_or_half(to)) fail(ErrorKind::kUnsupported, "it cannot give {}", to);
  return dequantize(node, {codes, scale, node.optional_input(2)}, block, to);
}

// [..., R / 16, 16, C / c0, c0] is stored as [..., C / c0, R / 16, 16, c0].
Results to_nz(NodeView& node) {
  Value* x = node.input(0);
  const int64_t rows = resolve_axis(-2, x->rank());
  x = split_into_blocks(node, split_into_blocks(node, x, rows + 1, extent_attribute(node, "c0")), rows,
                        kNzRows);
  ir::Axes order = ir::all_axes(x->rank());
  std::rotate(order.end() - 4, order.end() - 2, order.end() - 1);
  return node.add(ir::Transpose{order}, {x});
}

Results from_nz(NodeView& node) {
  Value* x = node.input(0);
  const int64_t rows = resolve_axis(-4, x->rank());
  const std::vector<ir::Size> size = node.sizes_in(node.input(1), "size");
  if (size.size() != 2) fail(ErrorKind::kInvalidModel, "its size is {}, not a pair", node.input(1)->type());
  for (const ir::Size& extent : size) node.require_at_most(0, extent, "its size is negative");
  node.require_at_most(1, x->shape().back(), "its input's last axis, c0, is empty");
  ir::Shape stored = x->shape();
  stored[rows] = floor_div(size[1] + stored.back() - 1, stored.back());
  stored[rows + 1] = floor_div(size[0] + (kNzRows - 1), kNzRows);
  stored[rows + 2] = kNzRows;
  require_shape(node, x, fmt::format("NZ form of {}", ir::format_shape(size)), stored);

  ir::Axes order = ir::all_axes(x->rank());
  std::rotate(order.end() - 4, order.end() - 3, order.end() - 1);
  x = node.add(ir::Transpose{order}, {x});
  return join_blocks(node, join_blocks(node, x, rows + 2, size[1]), rows, size[0]);
}

Results all_reduce(NodeView& node) {
  using enum ir::Reduction;
  const std::map<std::string, ir::Reduction> known{
      {"sum", kSum}, {"max", kMax}, {"min", kMin}, {"prod", kProduct}};
  const std::string name = node.optional_attribute<std::string>("op").value_or("sum");
  if (!known.contains(name))
    fail(ErrorKind::kInvalidModel, "its op is {}, not 'sum', 'max', 'min' or 'prod'", quote(name));
  return node.add(ir::AllReduce{.reduction = known.at(name), .sequence = node.next_collective()},
                  {node.input(0)});
}

Results advance_step(NodeView& node) {
  const std::string addressing = node.optional_attribute<std::string>("addressing").value_or("table");
  if (addressing != "table" && addressing != "strided")
    fail(ErrorKind::kInvalidModel, "its addressing is {}, not 'table' or 'strided'", quote(addressing));
  using enum ir::AdvanceStep::Input;
  ir::Values inputs(node.optional_input(kDrafts) || node.optional_input(kAccepted) ? kAccepted + 1 : kDrafts);
  for (size_t position = 0; position < inputs.size(); ++position) inputs[position] = node.input(position);
  return node.add_all(ir::AdvanceStep{node.attribute<int64_t>("block_size"), addressing == "strided"},
                      inputs);
}

}  // namespace

OperatorTable tilefuse_operators() {
  return {{"ai.tilefuse.AdvanceStep", advance_step},
          {"ai.tilefuse.AllReduce", all_reduce},
          {"ai.tilefuse.Dequantize", dequantize_blocks},
          {"ai.tilefuse.FromNZ", from_nz},
          {"ai.tilefuse.ToNZ", to_nz}};
}

}  // namespace tilefuse::frontend
