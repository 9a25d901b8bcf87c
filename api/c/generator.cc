#include "tilefuse/generator.h"

#include <deque>
#include <ranges>

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

namespace {

tilefuse_finish finish_of(const Progress& progress) {
  if (!progress.finish) return TILEFUSE_UNFINISHED;
  switch (*progress.finish) {
    case Finish::kLength: return TILEFUSE_FINISH_LENGTH;
    case Finish::kStop: return TILEFUSE_FINISH_STOP;
    case Finish::kFailed: return TILEFUSE_FINISH_FAILED;
    case Finish::kInvalidLogits: break;
  }
  return TILEFUSE_FINISH_INVALID_LOGITS;
}

// A Progress as C sees it.
class Report {
 public:
  explicit Report(Progress progress) : progress_(std::move(progress)) {
    for (const TokenLogprob& one : progress_.logprobs) add(one);
    for (const TokenLogprob& one : progress_.prompt_logprobs) add(one);
    view = {progress_.sequence,
            progress_.tokens.data(),
            progress_.tokens.size(),
            finish_of(progress_),
            progress_.seed ? 1 : 0,
            progress_.seed.value_or(0),
            progress_.finish == Finish::kFailed ? progress_.error.c_str() : nullptr,
            progress_.cached_tokens,
            logprobs_.data(),
            progress_.logprobs.size(),
            logprobs_.data() + progress_.logprobs.size(),
            progress_.prompt_logprobs.size()};
  }

  tilefuse_progress view{};

 private:
  void add(const TokenLogprob& one) {
    const auto& tokens = top_tokens_.emplace_back(std::ranges::to<std::vector>(std::views::keys(one.top)));
    const auto& values =
        top_logprobs_.emplace_back(std::ranges::to<std::vector>(std::views::values(one.top)));
    logprobs_.push_back({one.token, one.logprob, tokens.data(), values.data(), tokens.size()});
  }

  Progress progress_;
  std::vector<tilefuse_logprob> logprobs_;
  std::vector<std::vector<int64_t>> top_tokens_;
  std::vector<std::vector<double>> top_logprobs_;
};

Request request_of(std::span<const int64_t> prompt, const tilefuse_option* options) {
  using Text = std::string_view;
  Request request{{prompt.begin(), prompt.end()}};
  const auto count_into = [](std::optional<int64_t>& count) {
    return [&count](Text text) { count = parse_number<int64_t>(text); };
  };
  const auto allow = [&](Text text) {
    (request.allowed_tokens ? *request.allowed_tokens : request.allowed_tokens.emplace())
        .push_back(parse_number<int64_t>(text));
  };
  const auto bias = [&](Text text) {
    const auto [token, value] = name_and_value(text, "TOKEN=BIAS");
    request.logit_bias[parse_number<int64_t>(token)] = parse_number<double>(value);
  };
  read_options(options, {{"allowed_token", allow},
                         {"frequency_penalty", number_into(request.frequency_penalty)},
                         {"guided", flag_into(request.is_guided)},
                         {"logit_bias", bias},
                         {"logprobs", count_into(request.logprobs)},
                         {"max_new_tokens", count_into(request.max_new_tokens)},
                         {"min_p", number_into(request.min_p)},
                         {"n", number_into(request.n)},
                         {"presence_penalty", number_into(request.presence_penalty)},
                         {"prompt_logprobs", count_into(request.prompt_logprobs)},
                         {"repetition_penalty", number_into(request.repetition_penalty)},
                         {"seed", [&](Text text) { request.seed = parse_number<uint64_t>(text); }},
                         {"stop_token",
                          [&](Text text) { request.stop_tokens.push_back(parse_number<int64_t>(text)); }},
                         {"temperature", number_into(request.temperature)},
                         {"top_k", number_into(request.top_k)},
                         {"top_p", number_into(request.top_p)}});
  return request;
}

auto& generator_of(auto* handle) { return not_null(handle, "the generator")->generator; }

}  // namespace

struct tilefuse_generator {
  Generator generator;
  std::deque<Report> reports;
  std::vector<const tilefuse_progress*> views;
};

tilefuse_status tilefuse_generator_create(const tilefuse_plan* plan, const tilefuse_option* options,
                                          tilefuse_generator** generator) {
  return status_of([&] {
    GeneratorOptions generating;
    read_options(options, {{"kv_block_size", number_into(generating.kv_block_size)},
                           {"kv_blocks", number_into(generating.kv_blocks)},
                           {"max_sequences", number_into(generating.max_sequences)},
                           {"prefix_cache", flag_into(generating.prefix_cache)},
                           {"prompt_chunk", number_into(generating.prompt_chunk)},
                           {"speculate", number_into(generating.speculate)},
                           {"threads", number_into(generating.session.threads)}});
    not_null(generator, "the result");
    *generator = new tilefuse_generator{Generator(plan_of(plan), generating)};
  });
}

tilefuse_status tilefuse_generator_add(tilefuse_generator* generator, const int64_t* prompt, size_t length,
                                       const tilefuse_option* options, int64_t* sequence) {
  return tilefuse_generator_add_encoded(generator, prompt, length, nullptr, nullptr, 0, options, sequence);
}

tilefuse_status tilefuse_generator_add_encoded(tilefuse_generator* generator, const int64_t* prompt,
                                               size_t length, const char* const* names,
                                               const tilefuse_tensor* inputs, size_t input_count,
                                               const tilefuse_option* options, int64_t* sequence) {
  return status_of([&] {
    Request request = request_of(array_of(prompt, length, "the prompt"), options);
    for (const auto [name, input] :
         std::views::zip(array_of(names, input_count, "the names"), borrow(inputs, input_count, "input")))
      request.encoder_inputs.insert_or_assign(not_null(name, "a name"), input);
    not_null(sequence, "the result");
    *sequence = generator_of(generator).add(std::move(request));
  });
}

tilefuse_status tilefuse_generator_allow(tilefuse_generator* generator, int64_t sequence,
                                         const uint32_t* mask, size_t word_count) {
  return status_of([&] { generator_of(generator).allow(sequence, array_of(mask, word_count, "the mask")); });
}

tilefuse_status tilefuse_generator_cancel(tilefuse_generator* generator, int64_t sequence) {
  return status_of([&] { generator_of(generator).cancel(sequence); });
}

tilefuse_status tilefuse_generator_is_idle(const tilefuse_generator* generator, int* is_idle) {
  return status_of([&] { *not_null(is_idle, "the result") = generator_of(generator).is_idle() ? 1 : 0; });
}

tilefuse_status tilefuse_generator_step(tilefuse_generator* generator,
                                        const tilefuse_progress* const** progress, size_t* count) {
  return status_of([&] {
    const ArrayResult result(progress, count);
    std::vector<Progress> news = generator_of(generator).step();
    generator->reports.clear();
    generator->views.clear();
    for (Progress& one : news)
      generator->views.push_back(&generator->reports.emplace_back(std::move(one)).view);
    result.set(generator->views);
  });
}

void tilefuse_generator_free(tilefuse_generator* generator) { delete generator; }
