#pragma once

#include <algorithm>

#include "ir/graph/op.h"
#include "ir/program.h"

namespace tilefuse::ir {

// Stores each token's key and value in its slot of two pools of blocks. Then each token attends to the first
// `lengths` positions of its sequence, whose blocks are listed in its row of the tables:
//
//   softmax(scores((scale * q) · keys, bias)) · values
//
// The pools are inputs of the model. Any other op that reads them stores the same in them first, so the
// writes put no constraint on the order of nodes. To attend to an encoder, it has no keys, values or slots.
struct PagedAttention {
  static constexpr std::string_view kName = "PagedAttention";
  enum Input : size_t {
    kQueries,    // [tokens, heads, members, depth]: the members of a head share its keys and values.
    kKeys,       // [tokens, heads, depth]
    kValues,     // [tokens, heads, width]
    kKeyPool,    // [heads, blocks, depth, block size], so that keys lie in the lanes of a vector.
    kValuePool,  // [heads, blocks, block size, width]
    kSlots,      // [tokens]: block * block size + offset, or -1 to store nothing.
    kLengths,    // [tokens]: a token with none gives zeros.
    kTableRows,  // [tokens]
    kTables,     // [sequences, blocks of each]
    kInputCount  // The biases follow, if it has any, and then the sinks. Both are float32.
  };

  Program scores;
  double scale = 1;
  int64_t window = 0;   // If not 0, a token sees only this many of its last positions.
  int64_t context = 0;  // The longest sequence for which this op is proved to match the model.
  // The biases are [heads, members, length], by the key's position or by its distance from the query. The
  // last holds from there on.
  bool has_biases = false;
  bool is_bias_by_distance = false;
  bool has_sinks = false;  // They are [heads, members], and count as in Attention.

  void fields(this auto& self, const auto& visit) {
    visit("scores", self.scores);
    visit("scale", self.scale);
    visit_optional(visit, "window", self.window);
    visit("context", self.context);
    visit_optional(visit, "has_biases", self.has_biases);
    visit_optional(visit, "is_bias_by_distance", self.is_bias_by_distance);
    visit_optional(visit, "has_sinks", self.has_sinks);
  }

  int64_t bias_position(int64_t query, int64_t key, int64_t length) const {
    return std::clamp<int64_t>(is_bias_by_distance ? query - key : key, 0, length - 1);
  }

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.written_inputs = 1U << kKeyPool | 1U << kValuePool}; }
  static bool map_axis(AxisMap& map);
};

// Reads the indices of a PagedAttention, and throws kInvalidArgument for one that is out of range.
class PageTable {
 public:
  struct Slot {
    int64_t block;
    int64_t offset;
  };
  struct Positions {
    int64_t begin;
    int64_t end;
  };

  PageTable(const PagedAttention& op, std::span<const TensorView> inputs);

  int64_t block_size() const { return block_size_; }
  // The most positions that a token can see.
  int64_t longest() const { return longest_; }

  std::optional<Slot> own_slot(int64_t token) const;
  Positions seen_by(int64_t token) const;
  int64_t sequence_of(int64_t token) const;
  // The position must be below longest().
  Slot slot_of(int64_t sequence, int64_t position) const;

  [[noreturn]] static void refuse(PagedAttention::Input input, int64_t value, int64_t least, int64_t most);

 private:
  int64_t read(PagedAttention::Input input, int64_t offset, int64_t least, int64_t most) const;

  std::span<const TensorView> inputs_;
  int64_t window_;
  int64_t blocks_;
  int64_t block_size_;
  int64_t longest_;
};

}  // namespace tilefuse::ir
