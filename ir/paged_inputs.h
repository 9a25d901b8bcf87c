// The interface of a paged decoder, which the rewrite makes and a generator fills. Its inputs are the usual
// indices, its states, and then any further indices that those need. Its one output is the logits,
// float32[logits, vocabulary]. docs/generation.md says what each index holds.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "ir/graph/signature.h"

namespace tilefuse::ir::paged {

// All are int64.
enum Index : size_t {
  // clang-format off
  kTokens, kPositions, kLengths, kSlots, kTableRows, kTables, kLogitRows,
  kStateReads, kStateWrites, kSourceLengths, kSourceTables, kIsLong, kWindowSlots, kWindowTables,
  kIndexCount
  // clang-format on
};
inline constexpr size_t kUsualIndexCount = kStateReads;

inline constexpr std::array<std::string_view, kIndexCount> kIndexNames{
    "input_ids",           "input_positions",     "seq_lens",
    "slot_mapping",        "table_rows",          "block_tables",
    "logit_rows",          "state_reads",         "state_writes",
    "source_lens",         "source_block_tables", "is_long",
    "window_slot_mapping", "window_block_tables"};

// The sizes of the states.
inline constexpr std::string_view kBlocks = "blocks";
inline constexpr std::string_view kBlockSize = "block_size";
inline constexpr std::string_view kStateSlots = "state_slots";

// The entry points of an encoder-decoder. The first gives kHiddenStates. The second turns those into the
// states that are written once, as [1, heads, positions, width], each under its state's name.
inline constexpr std::string_view kEncode = "encode";
inline constexpr std::string_view kProject = "project";
inline constexpr std::string_view kHiddenStates = "encoder_hidden_states";
inline constexpr std::string_view kEncoderMask = "encoder_attention_mask";

// If only some layers have a window, the last two inputs give those their own blocks. A generator uses that
// to free them early. Any other caller does not see the two, and they then repeat these.
inline constexpr std::array kWindowDefaults{kSlots, kTables};

inline std::span<const Port> callers_inputs(const Signature& signature) {
  const std::span<const Port> all = signature.inputs;
  const bool has_window_tables = all.size() > kUsualIndexCount + kWindowDefaults.size() &&
                                 all.back().name == kIndexNames[kWindowTables] &&
                                 all[kTables].name == kIndexNames[kTables];
  return all.first(all.size() - (has_window_tables ? kWindowDefaults.size() : 0));
}

}  // namespace tilefuse::ir::paged
