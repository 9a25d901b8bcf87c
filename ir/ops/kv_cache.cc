#include "ir/ops/kv_cache.h"

#include <array>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

using enum AdvanceStep::Input;

constexpr std::array<std::string_view, 8> kInputNames{"input_tokens", "sampled_token_ids", "input_positions",
                                                      "seq_lens",     "slot_mapping",      "block_tables",
                                                      "spec_token",   "accepted_num"};
constexpr auto kAdvanced = AdvanceStep::kAdvanced;

void require_indices(const Type& type, std::string_view name, size_t rank) {
  if ((type.element != ElementType::kInt32 && type.element != ElementType::kInt64) || type.rank() != rank)
    fail(ErrorKind::kInvalidModel, "its {} must be int32 or int64 of rank {}, not {}", name, rank, type);
}

class Advancer {
 public:
  Advancer(const AdvanceStep& op, const Evaluation& tensors) : op_(op), tensors_(tensors) {}

  void advance_plainly() const {
    for (int64_t row = 0; row < extent(kTokens, 0); ++row) {
      const Integer length = get(kLengths, {row});
      if (row < extent(kSampled, 0)) {
        set_row(row, {get(kSampled, {row}), length, length + 1, slot_of(row, length)});
      } else {
        set_row(row, {0, 0, length, -1});
      }
    }
  }

  void advance_with_drafts() const {
    const int64_t width = extent(kSampled, 1);
    for (int64_t row = 0; row < extent(kTokens, 0); ++row) {
      const int64_t sequence = row / width;
      const int64_t draft = row % width - 1;
      const Integer position = get(kPositions, {row}) + get(kAccepted, {sequence}) + 1;
      set_row(row, {draft < 0 ? last_sampled(sequence) : get(kDrafts, {sequence, draft}), position,
                    position + 1, slot_of(sequence, position)});
    }
  }

 private:
  int64_t extent(size_t input, size_t axis) const { return tensors_.inputs[input].shape[axis]; }
  Integer get(size_t input, const Extents& index) const {
    return tensors_.inputs[input].get(index).as_integer();
  }

  Integer last_sampled(int64_t sequence) const {
    int64_t last = 0;
    while (last + 1 < extent(kSampled, 1) && get(kSampled, {sequence, last + 1}) != -1) ++last;
    return get(kSampled, {sequence, last});
  }

  Integer slot_of(int64_t sequence, Integer position) const {
    const int64_t width = extent(kTables, 1);
    if (position < 0 || position / op_.block_size >= width)
      AdvanceStep::refuse_position(sequence, position, width, op_.block_size);
    const auto column = static_cast<int64_t>(position / op_.block_size);
    const Integer block = op_.strided ? get(kTables, {0, column}) + Integer{sequence} * width
                                      : get(kTables, {sequence, column});
    return block * op_.block_size + position % op_.block_size;
  }

  // A slot that wrapped would be another sequence's.
  void set_row(int64_t row, const std::array<Integer, kAdvanced.size()>& values) const {
    for (size_t i = 0; i < values.size(); ++i) {
      const TensorView& output = tensors_.outputs[i];
      output.set({row}, Scalar::integer(values[i]));
      if (output.get({row}).as_integer() != values[i])
        AdvanceStep::refuse_value(row, i, values[i], output.type);
    }
  }

  const AdvanceStep& op_;
  const Evaluation& tensors_;
};

}  // namespace

Types Append::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(3);
  const Type& past = inputs[0];
  Type result = inputs[1];
  const std::string complaint = fmt::format("{} cannot be appended to the cache {}", result, past);
  if (past.element != result.element || past.rank() != 4 || result.rank() != 4)
    fail(ErrorKind::kInvalidModel, "{}", complaint);
  for (const size_t axis : {0, 1, 3})
    inference.require_equal(past.shape[axis], result.shape[axis], complaint);
  require_indices(inputs[2], "lengths", 1);
  inference.require_equal(inputs[2].shape[0], result.shape[0], "it needs one length for each sequence");
  inference.require_at_most(result.shape[2], capacity, "it adds more positions than the cache will have");
  result.shape[2] = capacity;
  return {result};
}

void Append::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  const int64_t held = evaluation.inputs[0].shape[2];
  const int64_t added = evaluation.inputs[1].shape[2];
  const uint64_t zero = 0;
  for (int64_t sequence = 0; sequence < output.shape[0]; ++sequence) {
    const auto length = static_cast<int64_t>(evaluation.inputs[2].get({sequence}).as_integer());
    if (length < 0 || length > held || length + added > output.shape[2]) {
      fail(ErrorKind::kInvalidArgument,
           "sequence {} has {} positions before its {} new ones, but the cache holds {}, and will hold {}",
           sequence, length, added, held, output.shape[2]);
    }
    const TensorView cache = output.at({sequence});
    const TensorView rest = cache.narrowed(1, length + added, output.shape[2] - length - added);
    copy_elements(evaluation.inputs[0].at({sequence}).narrowed(1, 0, length), cache.narrowed(1, 0, length));
    copy_elements(evaluation.inputs[1].at({sequence}), cache.narrowed(1, length, added));
    copy_elements(TensorView::dense(output.type, {}, &zero).broadcast_to(rest.shape), rest);
  }
}

Types AdvanceStep::infer(Inference& inference) const {
  const bool has_drafts = inference.inputs().size() > kDrafts;
  const std::span<const Type> inputs = inference.inputs(has_drafts ? kAccepted + 1 : kDrafts);
  if (block_size < 1 || block_size > INT32_MAX)
    fail(ErrorKind::kInvalidModel, "its block_size is {}, but must be from 1 to {}", block_size, INT32_MAX);
  if (has_drafts && strided) fail(ErrorKind::kUnsupported, "strided addressing cannot take drafts");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_matrix =
        i == kTables || i == kDrafts || (i == kSampled && (has_drafts || inputs[i].rank() > 1));
    require_indices(inputs[i], kInputNames[i], is_matrix ? 2 : 1);
  }

  const auto require = [&](size_t input, size_t axis, const Size& size, std::string_view rule) {
    inference.require_equal(
        inputs[input].shape[axis], size,
        fmt::format("its {} is {}, but needs {}", kInputNames[input], inputs[input], rule));
  };
  const Size& rows = inputs[kTokens].shape[0];
  const Size& sequences = inputs[kSampled].shape[0];
  if (has_drafts) {
    const Size width = 1 + inputs[kDrafts].shape[1];
    require(kSampled, 1, width, "one column more than spec_token");
    require(kDrafts, 0, sequences, "a row for each of sampled_token_ids");
    require(kAccepted, 0, sequences, "an entry for each row of sampled_token_ids");
    require(kTokens, 0, sequences * width, "an entry for each of sampled_token_ids");
  } else {
    if (inputs[kSampled].rank() == 2) require(kSampled, 1, 1, "one column");
    inference.require_at_most(sequences, rows, "it has more sampled_token_ids than input_tokens");
  }
  inference.require_at_most(strided ? min(sequences, 1) : sequences, inputs[kTables].shape[0],
                            "its block_tables have too few rows");
  Types outputs;
  for (const size_t input : kAdvanced) {
    require(input, 0, rows, "the length of input_tokens");
    outputs.push_back(inputs[input]);
  }
  return outputs;
}

void AdvanceStep::evaluate(const Evaluation& evaluation) const {
  const Advancer advancer(*this, evaluation);
  evaluation.inputs.size() > kDrafts ? advancer.advance_with_drafts() : advancer.advance_plainly();
}

void AdvanceStep::refuse_position(int64_t sequence, Integer position, int64_t blocks, int64_t block_size) {
  fail(ErrorKind::kInvalidArgument,
       "sequence {} is at position {}, outside block_tables, whose rows hold {} blocks of {}", sequence,
       position, blocks, block_size);
}

void AdvanceStep::refuse_value(int64_t row, size_t output, Integer value, ElementType type) {
  fail(ErrorKind::kInvalidArgument, "row {} of {} would be {}, which does not fit {}", row,
       kInputNames[kAdvanced[output]], value, type);
}

}  // namespace tilefuse::ir
