#include "generation/requests.h"

#include <bit>
#include <cmath>
#include <ranges>

#include "ir/ops/random.h"
#include "support/error.h"
#include "support/hash.h"

namespace tilefuse::generation {
namespace {

constexpr int64_t kUsualNewTokens = 256;

void require(bool is_valid, std::string_view name, const auto& value, std::string_view range) {
  if (!is_valid) fail(ErrorKind::kInvalidArgument, "{} is {}, but must be {}", name, value, range);
}

void check_sampling(const Request& request) {
  const auto require_within = [](std::string_view name, auto value, decltype(value) least,
                                 decltype(value) most) {
    require(value >= least && value <= most, name, value, fmt::format("from {} to {}", least, most));
  };
  require(std::isfinite(request.temperature) && request.temperature >= 0, "the temperature",
          request.temperature, "finite and at least 0");
  require(request.top_k >= 0, "top_k", request.top_k, "at least 0");
  require(request.top_p > 0 && request.top_p <= 1, "top_p", request.top_p, "above 0 and at most 1");
  require_within("min_p", request.min_p, 0, 1);
  require(std::isfinite(request.repetition_penalty) && request.repetition_penalty > 0, "repetition_penalty",
          request.repetition_penalty, "finite and above 0");
  require(std::isfinite(request.presence_penalty), "presence_penalty", request.presence_penalty, "finite");
  require(std::isfinite(request.frequency_penalty), "frequency_penalty", request.frequency_penalty, "finite");
  for (const double bias : std::views::values(request.logit_bias))
    require(bias < INFINITY, "a logit's bias", bias, "finite, or minus infinity");
  require_within("logprobs", request.logprobs.value_or(0), 0, Request::kMostLogprobs);
  require_within("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, Request::kMostLogprobs);
  require_within("n", request.n, 1, Request::kMostSamples);
}

void check_tokens(const Request& request, int64_t vocabulary) {
  const auto check = [&](const auto& tokens, std::string_view role) {
    for (const int64_t token : tokens) {
      if (token >= 0 && token < vocabulary) continue;
      fail(ErrorKind::kInvalidArgument, "the {} {} is outside the vocabulary, which runs from 0 to {}", role,
           token, vocabulary - 1);
    }
  };
  if (request.prompt.empty()) fail(ErrorKind::kInvalidArgument, "the prompt is empty");
  check(request.prompt, "token");
  check(request.stop_tokens, "stop token");
  check(std::views::keys(request.logit_bias), "biased token");
  if (!request.allowed_tokens) return;
  if (request.allowed_tokens->empty()) fail(ErrorKind::kInvalidArgument, "no token is allowed");
  check(*request.allowed_tokens, "allowed token");
}

}  // namespace

int64_t check_request(const Request& request, const Limits& limits) {
  check_tokens(request, limits.decoder.vocabulary);
  check_sampling(request);
  if (!limits.takes_encoder_inputs && !request.encoder_inputs.empty())
    fail(ErrorKind::kInvalidArgument, "the model has no encoder to take inputs for");
  const int64_t given = std::ssize(request.prompt);
  const int64_t wanted = request.max_new_tokens.value_or(
      std::clamp<int64_t>(limits.longest_sequence() - given, 1, kUsualNewTokens));
  require(wanted >= 0, "the number of new tokens", wanted, "at least 0");
  const auto refuse_length = [&](std::string_view limit) {
    fail(ErrorKind::kInvalidArgument, "the prompt's {} tokens and {} new ones are a longer context than {}",
         given, wanted, limit);
  };
  const StateLayout& layout = limits.layout;
  if (wanted > limits.decoder.context - given)
    refuse_length(fmt::format("the model's {} positions", limits.decoder.context));
  if (wanted > layout.positions() - given)
    refuse_length(fmt::format("the pool's {} positions, in {} blocks of {}", layout.positions(),
                              layout.blocks, layout.block_size));
  return wanted;
}

uint64_t fingerprint_of(const Request& request) {
  uint64_t hash = 0;
  const auto add = [&](auto... words) { ((hash = ir::split_mix(hash, words)), ...); };
  const auto add_reals = [&](auto... reals) { add(std::bit_cast<uint64_t>(reals)...); };
  add(request.prompt.size(), request.stop_tokens.size(), request.max_new_tokens.value_or(-1), request.top_k,
      request.seed.has_value(), request.seed.value_or(0), request.is_guided,
      request.prompt_logprobs.has_value(), request.n);
  add_reals(request.temperature, request.top_p, request.min_p, request.repetition_penalty,
            request.presence_penalty, request.frequency_penalty);
  std::ranges::for_each(request.prompt, add);
  std::ranges::for_each(request.stop_tokens, add);
  std::ranges::for_each(request.allowed_tokens.value_or(std::vector<int64_t>()), add);
  for (const auto& [token, bias] : request.logit_bias) add(token, std::bit_cast<uint64_t>(bias));
  for (const auto& [name, tensor] : request.encoder_inputs) {
    const std::span<const std::byte> bytes = tensor.bytes();
    add(hash_text({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  return hash;
}

}  // namespace tilefuse::generation
