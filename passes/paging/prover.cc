#include "passes/paging/prover.h"

#include "ir/decoder_ports.h"
#include "ir/ops/indexing.h"

namespace tilefuse::passes {
namespace {

bool finds_its_indices(Step& step, const ir::Node& lookup, int64_t first_axis) {
  try {
    step.for_each_index(step.shape(lookup.input(1)), [&](const Index& index) {
      const auto axis = first_axis + (lookup.op().as<ir::GatherNd>() ? step.cells().pin(index.back()) : 0);
      step.resolve_index(step.element(lookup.input(1), index), step.size(lookup.input(0)->shape()[axis]));
    });
    return true;
  } catch (const StepFails&) {
    return false;
  }
}

}  // namespace

Prover::Prover(const Decoder& decoder) : decoder_(decoder), context_(kLongest) {
  for (const auto& [past, added] : {std::pair(0, 1), std::pair(1, 1), std::pair(0, 2)}) {
    if (const ir::Check* check = failed_check(past, added))
      refuse_paging("it does not take {} tokens after {}: {}", added, past, check->complaint);
  }
  for (const ir::Check& check : decoder.graph().signature().checks.all())
    limit_context([&](Step& step) { return step.passes(check); });
  for (const ir::Node* node : decoder.nodes()) {
    const std::optional<int64_t> axis = node->op().traits().indexed_axis;
    if (!axis || !decoder.is_positional(node->input(1))) continue;
    limit_context([&](Step& step) { return finds_its_indices(step, *node, *axis); });
    if (context_ < 2) refuse_paging("{} fails at position {}", ir::describe(node->origins), context_);
  }
  // A slice that runs off the end of a table of positions leaves no token at all.
  limit_context([&](Step& step) { return step.cells().at_most(1, step.size(decoder.logits()->shape()[1])); });
  if (context_ == kLongest) context_ = ir::kUsualContext;
}

void Prover::limit_context(const std::function<bool(Step&)>& accepts) {
  Cells cells;
  try {
    cells.sweep(0, context_ - 1, [&](const Affine& past) {
      Step single = step(cells, past, 1);
      if (cells.sample(past) < context_ && !accepts(single))
        context_ = static_cast<int64_t>(cells.sample(past));
    });
  } catch (const Unproved&) {  // NOLINT(bugprone-empty-catch)
    // A context that is too long does no harm: where the model fails, a proof or the run fails too.
  }
}

const ir::Check* Prover::failed_check(int64_t past, int64_t added) {
  Cells none;
  Step concrete = step(none, past, added);
  for (const ir::Check& check : decoder_.graph().signature().checks.all()) {
    if (!concrete.passes(check)) return &check;
  }
  return nullptr;
}

void Prover::in_every_step(Cells& cells, const Affine& query, const Affine& last,
                           const std::function<void(Step&)>& claim) {
  const auto is_rejected = [&](const Affine& past, const Affine& added, const Unproved& failure) {
    // Single tokens always count, so that each position is proved in some step.
    if (cells.equal(added, 1)) return false;
    if (dynamic_cast<const StepFails*>(&failure)) return true;
    const ir::Check* check =
        failed_check(static_cast<int64_t>(cells.sample(past)), static_cast<int64_t>(cells.sample(added)));
    return check && !step(cells, past, added).passes(*check);
  };
  cells.sweep(0, query, [&](const Affine& past) {
    cells.sweep(last + 1, context_, [&](const Affine& length) {
      const auto try_with = [&](const Affine& source) {
        try {
          Step whole = step(cells, past, length - past, source);
          claim(whole);
        } catch (const Unproved& failure) {
          if (!is_rejected(past, length - past, failure)) throw;
        }
      };
      decoder_.has_encoder() ? cells.sweep(1, kLongest, try_with) : try_with(Decoder::kUsualSource);
    });
  });
}

bool Prover::always(const std::function<bool(Step&, const Affine&)>& claim) {
  Cells cells;
  try {
    cells.sweep(0, context_ - 1, [&](const Affine& position) {
      in_every_step(cells, position, position, [&](Step& step) {
        if (!claim(step, position)) throw Unproved("it is false");
      });
    });
    return true;
  } catch (const Unproved&) {
    return false;
  }
}

std::optional<ir::Size> Prover::size_for(const ir::Size& size, const ir::Size& tokens) {
  if (size.constant()) return size;
  const auto [known, is_new] = sizes_.try_emplace(size);
  if (is_new) {
    // Two steps suggest the line, and the proof decides.
    const auto after = [&](int64_t added) { return size.evaluate(decoder_.symbols_for(0, added)); };
    const int64_t at_one = after(1);
    const int64_t slope = after(2) - at_one;
    const auto is_on_line = [&](Step& step, const Affine& /*position*/) {
      return step.cells().equal(step.size(size), (step.added() - 1) * slope + at_one);
    };
    if (always(is_on_line)) known->second = Line{slope, ir::Scalar::integer(at_one - slope)};
  }
  return known->second.transform(
      [&](const Line& line) { return line.slope * tokens + static_cast<int64_t>(line.offset.as_integer()); });
}

ir::Shape Prover::shape_for(const ir::Value* value, const ir::Size& tokens) {
  ir::Shape shape;
  for (const ir::Size& axis : value->shape()) {
    const std::optional<ir::Size> size = size_for(axis, tokens);
    if (!size) refuse_paging("the size {} depends on more than the number of new tokens", axis);
    shape.push_back(*size);
  }
  return shape;
}

void Prover::find_jump(const ir::Value* value, Line& line, int64_t& length) {
  Cells cells;
  try {
    cells.sweep(0, context_ - 1, [&](const Affine& past) {
      const Affine excess = step(cells, past, 1).element(value, Index(value->rank())).number() -
                            past * line.slope - line.offset.as_integer();
      if (cells.equal(excess, 0)) return;
      line.jump = static_cast<int64_t>(cells.sample(excess));
      length = static_cast<int64_t>(cells.sample(past));
      throw Unproved("it has jumped");
    });
  } catch (const Unproved&) {  // NOLINT(bugprone-empty-catch): the proof decides.
  }
}

std::optional<Line> Prover::line_of(const ir::Value* value) {
  const ir::Size tokens = ir::Size::symbol(0, "tokens");
  std::optional<size_t> token_axis;
  Index others;
  for (const ir::Size& axis : value->shape()) {
    const std::optional<ir::Size> size = size_for(axis, tokens);
    if (size == tokens && !token_axis) {
      token_axis = others.size();
    } else if (!size || size->constant().value_or(0) < 1) {
      return std::nullopt;
    }
    others.emplace_back(size->constant().value_or(1));
  }

  // The first two tokens suggest the line, and the proof decides.
  Cells none;
  std::vector<Element> first;
  try {
    for (const int past : {0, 1}) first.push_back(step(none, past, 1).element(value, Index(value->rank())));
  } catch (const Unproved&) {
    return std::nullopt;
  }
  const bool counts =
      token_axis && first[0].whole() && first[1].whole() && value->element() != ElementType::kBool;
  const auto slope =
      static_cast<int64_t>(counts ? (first[1].number() - first[0].number()).constant_term() : 0);
  Line line{slope, first[0].pin(none)};
  int64_t length = restart_length_;
  if (slope != 0 && !is_float(value->element())) find_jump(value, line, length);
  if (restart_length_ != 0 && length != restart_length_) return std::nullopt;
  const auto is_on_line = [&](Step& step, const Affine& position) {
    const int64_t jump =
        line.jump == 0 || step.cells().at_most(step.past() + step.added(), length) ? 0 : line.jump;
    step.for_each_index(others, [&](Index index) {
      if (token_axis) index[*token_axis] = position - step.past();
      const Element element = step.element(value, index);
      const bool fits =
          slope == 0 ? element.is_same(step.cells(), first[0])
                     : element.whole() &&
                           step.cells().equal(element.number(), first[0].number() + position * slope + jump);
      if (!fits) throw Unproved("it is not on the line");
    });
    return true;
  };
  if (!always(is_on_line)) return std::nullopt;
  restart_length_ = length;
  return line;
}

}  // namespace tilefuse::passes
