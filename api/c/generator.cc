#include "tilefuse/generator.h"

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

struct tilefuse_generator {
  Generator generator;
  std::vector<Progress> progress;
  std::vector<tilefuse_progress> progress_views;
  std::vector<const tilefuse_progress*> progress_pointers;
};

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

auto& generator_of(auto* handle) { return not_null(handle, "the generator")->generator; }

}  // namespace

tilefuse_status tilefuse_generator_create(const tilefuse_plan* plan, const tilefuse_option* options,
                                          tilefuse_generator** generator) {
  return status_of([&] {
    GeneratorOptions generating;
    read_options(options, {{"kv_block_size", number_into(generating.kv_block_size)},
                           {"kv_blocks", number_into(generating.kv_blocks)},
                           {"max_sequences", number_into(generating.max_sequences)},
                           {"prompt_chunk", number_into(generating.prompt_chunk)},
                           {"speculate", number_into(generating.speculate)},
                           {"threads", number_into(generating.session.threads)}});
    not_null(generator, "the result");
    *generator = new tilefuse_generator{Generator(plan_of(plan), generating)};
  });
}

tilefuse_status tilefuse_generator_add(tilefuse_generator* generator, const int64_t* prompt, size_t length,
                                       const tilefuse_option* options, int64_t* sequence) {
  return status_of([&] {
    const std::span tokens = array_of(prompt, length, "the prompt");
    Request request{{tokens.begin(), tokens.end()}};
    read_options(
        options,
        {{"max_new_tokens",
          [&](std::string_view text) { request.max_new_tokens = parse_number<int64_t>(text); }},
         {"seed", [&](std::string_view text) { request.seed = parse_number<uint64_t>(text); }},
         {"stop_token",
          [&](std::string_view text) { request.stop_tokens.push_back(parse_number<int64_t>(text)); }},
         {"temperature", number_into(request.temperature)},
         {"top_k", number_into(request.top_k)},
         {"top_p", number_into(request.top_p)}});
    not_null(sequence, "the result");
    *sequence = generator_of(generator).add(std::move(request));
  });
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
    generator->progress = generator_of(generator).step();
    generator->progress_views.clear();
    for (const Progress& one : generator->progress)
      generator->progress_views.push_back({one.sequence, one.tokens.data(), one.tokens.size(), finish_of(one),
                                           one.seed ? 1 : 0, one.seed.value_or(0),
                                           one.finish == Finish::kFailed ? one.error.c_str() : nullptr});
    generator->progress_pointers.clear();
    for (const tilefuse_progress& view : generator->progress_views)
      generator->progress_pointers.push_back(&view);
    result.set(generator->progress_pointers);
  });
}

void tilefuse_generator_free(tilefuse_generator* generator) { delete generator; }
