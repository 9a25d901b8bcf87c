// The inputs of a decoder with a paged cache, which the rewrite makes and a generator fills. All are int64.
// The pools follow them, and the one output is the logits, float32[logits, vocabulary].
#pragma once

#include <array>
#include <string_view>

namespace tilefuse::ir::paged {

enum Input : size_t { kTokens, kPositions, kLengths, kSlots, kTableRows, kTables, kLogitRows, kFirstPool };

inline constexpr std::array<std::string_view, kFirstPool> kInputNames{
    "input_ids", "input_positions", "seq_lens", "slot_mapping", "table_rows", "block_tables", "logit_rows"};

enum Symbol : size_t { kTokenCount, kSequences, kTableWidth, kLogitCount, kBlocks, kBlockSize, kSymbolCount };

inline constexpr std::array<std::string_view, kSymbolCount> kSymbolNames{"tokens", "sequences", "table_width",
                                                                         "logits", "blocks",    "block_size"};

}  // namespace tilefuse::ir::paged
