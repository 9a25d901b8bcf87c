#pragma once

#include <algorithm>
#include <array>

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
//
// In pools of int8, each key and value is what round_to_int8 makes of it, followed by the bytes of its scale.
// A key first goes through rotate_blocks, since a few of its channels may dwarf the others. Against such
// pools, a kernel may round the queries and the weights to 16 bits.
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
    kInputCount  // Then come any biases, sinks, cosines and sines, in that order and in float32.
  };
  using ScaleBytes = std::array<std::byte, sizeof(float)>;

  Program scores;
  double scale = 1;
  int64_t window = 0;   // If not 0, a token sees only this many of its last positions.
  int64_t context = 0;  // The longest sequence for which this op is proved to match the model.
  // The biases are [heads, members, length], by the key's position or by its distance from the query. The
  // last holds from there on.
  bool has_biases = false;
  bool is_bias_by_distance = false;
  bool has_sinks = false;  // They are [heads, members], and count as in Attention.
  // Queries and keys first go through Rotary, with cosines and sines of [tokens, angles].
  bool has_rotary = false;
  bool is_interleaved = false;

  void fields(this auto& self, const auto& visit) {
    visit("scores", self.scores);
    visit("scale", self.scale);
    visit_optional(visit, "window", self.window);
    visit("context", self.context);
    visit_optional(visit, "has_biases", self.has_biases);
    visit_optional(visit, "is_bias_by_distance", self.is_bias_by_distance);
    visit_optional(visit, "has_sinks", self.has_sinks);
    visit_optional(visit, "has_rotary", self.has_rotary);
    visit_optional(visit, "is_interleaved", self.is_interleaved);
  }

  size_t sinks_input() const { return kInputCount + (has_biases ? 1 : 0); }
  size_t cosines_input() const { return sinks_input() + (has_sinks ? 1 : 0); }
  // The elements that a pool of this type has for a key or a value of this length.
  static Size stored_length(ElementType pool, const Size& length) {
    return pool == ElementType::kInt8 ? length + int64_t{sizeof(ScaleBytes)} : length;
  }

  int64_t bias_position(int64_t query, int64_t key, int64_t length) const {
    return std::clamp<int64_t>(is_bias_by_distance ? query - key : key, 0, length - 1);
  }

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.written_inputs = 1U << kKeyPool | 1U << kValuePool}; }
  bool map_axis(AxisMap& map) const;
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
