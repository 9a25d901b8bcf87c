#pragma once

#include <fmt/format.h>

#include <optional>
#include <stdexcept>

#include "ir/graph/graph.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::passes {

// Says why a model's cache cannot be paged. A decoder can then still be run as it is.
struct Unpageable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Arguments>
[[noreturn]] void refuse_paging(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Unpageable(fmt::format(format, std::forward<Arguments>(arguments)...));
}

struct Paging {
  std::optional<ElementType> cache_type = std::nullopt;
  // The cached branch of a merged decoder only ever takes one token, so it need not mask later ones.
  bool is_cached_branch = false;
};

// Rewrites a decoder whose attentions are fused, to have the inputs of ir/paged_inputs.h.
DecoderInfo page_cache(ir::Graph& decoder, const Paging& paging);

// For the other branch of a merged decoder, which takes the prompt. It has been given a prompt of `length`
// tokens, so its masks are constants.
void require_causal_start(const ir::Graph& first_branch, int64_t length);

}  // namespace tilefuse::passes
