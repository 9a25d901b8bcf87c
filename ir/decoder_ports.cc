#include "ir/decoder_ports.h"

#include <map>
#include <ranges>

#include "ir/paged_inputs.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

using Role = DecoderPorts::Role;

// "0.key" of "past_key_values.0.key", "past.0.key" and "present.0.key".
std::optional<std::string_view> name_of_cache(std::string_view name, std::string_view tense) {
  constexpr std::string_view kFiller = "_key_values";
  if (!name.starts_with(tense)) return std::nullopt;
  name.remove_prefix(tense.size());
  return name.starts_with(kFiller) ? name.substr(kFiller.size()) : name;
}

DecoderPorts::Input as_past(const Port& input, const Signature& signature) {
  const std::optional<size_t> present = present_of(input, signature);
  const Type* later = present ? &signature.outputs[*present].type : nullptr;
  if (!later || later->element != input.type.element || later->rank() != input.type.rank())
    fail(ErrorKind::kUnsupported,
         "its input {} is not 'input_ids', 'attention_mask', 'position_ids' or a past with a present of the "
         "same name",
         quote(input.name));
  for (const auto [own, next] : std::views::zip(input.type.shape, later->shape) | std::views::drop(1)) {
    if (own.constant() && own != next && !next.as_symbol())
      fail(ErrorKind::kUnsupported, "its input {} is {}, so it cannot take its present, {}",
           quote(input.name), input.type, *later);
  }
  return {Role::kPast, present, input.name.contains(".encoder.")};
}

}  // namespace

std::optional<size_t> present_of(const Port& past, const Signature& signature) {
  const std::optional<std::string_view> cache = name_of_cache(past.name, "past");
  const auto found = std::ranges::find(
      signature.outputs, cache, [](const Port& output) { return name_of_cache(output.name, "present"); });
  return cache && found != signature.outputs.end() ? std::optional<size_t>(found - signature.outputs.begin())
                                                   : std::nullopt;
}

size_t logits_of(const Signature& signature) {
  std::vector<std::string> names;
  size_t last = 0;
  for (const auto [position, output] : std::views::enumerate(signature.outputs)) {
    if (output.type.rank() != 3) continue;
    if (output.name == "logits") return position;
    names.push_back(output.name);
    last = position;
  }
  if (names.size() != 1)
    fail(ErrorKind::kUnsupported, "it needs one output of three axes, or one named 'logits', but has {}",
         quote_list(names));
  return last;
}

DecoderPorts DecoderPorts::of(const Signature& signature) {
  const std::map<std::string_view, Role> roles{{"input_ids", Role::kTokens},
                                               {"attention_mask", Role::kMask},
                                               {"position_ids", Role::kPositions},
                                               {"cache_position", Role::kCachePositions},
                                               {"use_cache_branch", Role::kUsesCache},
                                               {paged::kHiddenStates, Role::kFromEncoder},
                                               {paged::kEncoderMask, Role::kFromEncoder}};
  const auto tokens = std::ranges::find(signature.inputs, "input_ids", &Port::name);
  if (tokens == signature.inputs.end()) fail(ErrorKind::kUnsupported, "it has no input named 'input_ids'");
  if (tokens->type.rank() != 2 || is_float(tokens->type.element) ||
      tokens->type.shape[0].constant().value_or(1) != 1 || tokens->type.shape[1].constant().value_or(1) != 1)
    fail(ErrorKind::kUnsupported,
         "its input 'input_ids' is {}, but must take the integers of one sequence, of any length or one at a "
         "time",
         tokens->type);
  DecoderPorts ports{.logits = logits_of(signature)};
  for (const Port& input : signature.inputs) {
    const auto role = roles.find(input.name);
    ports.inputs.push_back(role != roles.end() ? Input{role->second} : as_past(input, signature));
  }
  if (std::ranges::any_of(ports.inputs, &Input::is_written_once) && !ports.has(Role::kUsesCache))
    fail(ErrorKind::kUnsupported, "nothing computes its encoder's pasts; use decoder_model_merged.onnx");
  // Or else an encoder would pass for one.
  if (!ports.has(Role::kPast) && signature.outputs[ports.logits].name != "logits")
    fail(ErrorKind::kUnsupported, "it has no past, and no output named 'logits'");
  const Type& logits = signature.outputs[ports.logits].type;
  if (!is_float(logits.element) || logits.shape[2].constant() <= 0)
    fail(ErrorKind::kUnsupported, "its logits are {}, not floats of [batch, tokens, vocabulary]", logits);
  return ports;
}

bool DecoderPorts::has(Role role) const { return std::ranges::contains(inputs, role, &Input::role); }

DecoderInfo DecoderPorts::unpaged(const Signature& signature, std::string reason) const {
  return {.vocabulary = std::min<int64_t>(signature.outputs[logits].type.shape[2].constant_term(), INT32_MAX),
          .context = kUsualContext,
          .unpaged_reason = std::move(reason)};
}

}  // namespace tilefuse::ir
