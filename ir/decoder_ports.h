// Hugging Face's names for the inputs and outputs of an exported decoder.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/signature.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::ir {

// The context of a model that sets no limit of its own.
inline constexpr int64_t kUsualContext = 1 << 17;

// What each input is for, if a decoder is run as it was exported.
struct DecoderPorts {
  enum class Role { kTokens, kMask, kPositions, kCachePositions, kUsesCache, kFromEncoder, kPast };
  struct Input {
    Role role;
    std::optional<size_t> present = std::nullopt;  // The output that a past takes in the next step.
    bool is_written_once = false;                  // If so, it takes only that of the first step.
  };

  std::vector<Input> inputs;
  size_t logits = 0;

  // Throws kUnsupported, with the reason, unless the signature is a decoder's.
  static DecoderPorts of(const Signature& signature);

  bool has(Role role) const;
  // What a plan of this signature declares, if its cache is not paged for this reason.
  DecoderInfo unpaged(const Signature& signature, std::string reason) const;
};

// The output that a past takes in the next step, by its name.
std::optional<size_t> present_of(const Port& past, const Signature& signature);

// The output named "logits", or else the only one of three axes. Throws kUnsupported if there is none.
size_t logits_of(const Signature& signature);

}  // namespace tilefuse::ir
