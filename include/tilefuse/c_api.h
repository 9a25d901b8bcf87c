// tilefuse for C99, and for other languages. A program that is built with this header runs with the
// libraries of any later release.
//
// A function that gives a status sets its results only on success. A handle is freed once, by its own
// function, which also takes NULL. Any threads may share a plan, and it may be freed while sessions and
// generators use it. Each of those serves one thread at a time, and stays usable after a failure.
#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size)
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// As in error.h. Later releases may add failures.
typedef enum tilefuse_status {
  TILEFUSE_OK = 0,
  TILEFUSE_INVALID_MODEL = 1,
  TILEFUSE_UNSUPPORTED = 2,
  TILEFUSE_INVALID_PLAN = 3,
  TILEFUSE_INVALID_ARGUMENT = 4,
  TILEFUSE_IO = 5,
  TILEFUSE_OUT_OF_MEMORY = 6,
  TILEFUSE_INTERNAL = 7,
  TILEFUSE_RANK_FAILURE = 8,
  TILEFUSE_DEVICE = 9,
} tilefuse_status;

/// The message of the calling thread's last failure. It is valid until that thread's next.
const char* tilefuse_last_error(void);
const char* tilefuse_version(void);
/// Registers the operators of a shared library, as in operator.h.
tilefuse_status tilefuse_load_plugin(const char* path);

/// Options come as an array that ends with a NULL name, or as NULL for none.
typedef struct tilefuse_option {
  const char* name;
  const char* value;
} tilefuse_option;

/// The usual element types. Every other has ONNX's number too, as in element_type.h.
enum {
  TILEFUSE_FLOAT32 = 1,
  TILEFUSE_UINT8 = 2,
  TILEFUSE_INT8 = 3,
  TILEFUSE_INT32 = 6,
  TILEFUSE_INT64 = 7,
  TILEFUSE_BOOL = 9,
  TILEFUSE_FLOAT16 = 10,
  TILEFUSE_FLOAT64 = 11,
  TILEFUSE_BFLOAT16 = 16,
};

/// A dense array in row-major order, aligned for its type.
typedef struct tilefuse_tensor {
  int32_t type;
  size_t rank;
  const int64_t* shape;
  void* data;
} tilefuse_tensor;

/// An input or output of a plan. Later releases may add fields.
typedef struct tilefuse_tensor_info {
  const char* name;
  int32_t type;
  size_t rank;
  const int64_t* shape;         ///< -1 where the size varies from run to run.
  const char* const* formulas;  ///< Each size as text: a number, a symbol's name, or a formula.
  int is_updated;               ///< Whether it is an input that a run writes to, as it does to a paged cache.
} tilefuse_tensor_info;

typedef struct tilefuse_plan tilefuse_plan;

/// Only these two are in the compiler's library. Their options are those of set_option in compile.h.
tilefuse_status tilefuse_compile_file(const char* path, const tilefuse_option* options, tilefuse_plan** plan);
tilefuse_status tilefuse_compile_bytes(const void* model, size_t size, const tilefuse_option* options,
                                       tilefuse_plan** plan);

/// Its option is "verify_weights".
tilefuse_status tilefuse_plan_load(const char* path, const tilefuse_option* options, tilefuse_plan** plan);
tilefuse_status tilefuse_plan_save(const tilefuse_plan* plan, const char* path);
/// The arrays belong to the plan.
tilefuse_status tilefuse_plan_inputs(const tilefuse_plan* plan, const tilefuse_tensor_info* const** inputs,
                                     size_t* count);
tilefuse_status tilefuse_plan_outputs(const tilefuse_plan* plan, const tilefuse_tensor_info* const** outputs,
                                      size_t* count);
/// The value of an entry of the model's metadata, or null if it has none. It belongs to the plan.
tilefuse_status tilefuse_plan_metadata(const tilefuse_plan* plan, const char* key, const char** value);
/// What the numbers in its tensors of strings stand for, as in model_info.h.
tilefuse_status tilefuse_plan_strings(const tilefuse_plan* plan, const char* const** strings, size_t* count);
void tilefuse_plan_free(tilefuse_plan* plan);

typedef struct tilefuse_session tilefuse_session;

/// Its options are "threads" and "seed", as in session.h.
tilefuse_status tilefuse_session_create(const tilefuse_plan* plan, const tilefuse_option* options,
                                        tilefuse_session** session);
/// Tensors are in the plan's order. The outputs belong to the session until its next run has ended, so they
/// may be that run's inputs.
tilefuse_status tilefuse_session_run(tilefuse_session* session, const tilefuse_tensor* inputs,
                                     size_t input_count, const tilefuse_tensor** outputs,
                                     size_t* output_count);
/// Writes into the caller's tensors, which must have the outputs' shapes and overlap no other.
tilefuse_status tilefuse_session_run_into(tilefuse_session* session, const tilefuse_tensor* inputs,
                                          size_t input_count, const tilefuse_tensor* outputs,
                                          size_t output_count);
void tilefuse_session_free(tilefuse_session* session);

typedef struct tilefuse_generator tilefuse_generator;

/// Later releases may add reasons.
typedef enum tilefuse_finish {
  TILEFUSE_UNFINISHED = 0,
  TILEFUSE_FINISH_LENGTH = 1,
  TILEFUSE_FINISH_STOP = 2,
  TILEFUSE_FINISH_INVALID_LOGITS = 3,
  TILEFUSE_FINISH_FAILED = 4,
} tilefuse_finish;

/// A token's log-probability, and those of the likeliest tokens in its place.
typedef struct tilefuse_logprob {
  int64_t token;
  double logprob;
  const int64_t* top_tokens;
  const double* top_logprobs;
  size_t top_count;
} tilefuse_logprob;

/// What one step did for one sequence. Later releases may add fields.
typedef struct tilefuse_progress {
  int64_t sequence;
  const int64_t* tokens;
  size_t token_count;
  tilefuse_finish finish;
  int has_seed;       ///< 0 if it draws nothing, as at a temperature of 0.
  uint64_t seed;      ///< The request's, or else a fresh one. As the option "seed", it repeats the sequence.
  const char* error;  ///< Why it has ended as TILEFUSE_FINISH_FAILED, and otherwise NULL.
  int64_t cached_tokens;             ///< Those of its prompt that it did not have to compute.
  const tilefuse_logprob* logprobs;  ///< For each of `tokens`, if they were asked for.
  size_t logprob_count;
  const tilefuse_logprob* prompt_logprobs;  ///< All come with the sequence's first progress.
  size_t prompt_logprob_count;
} tilefuse_progress;

/// As in generator.h. The options are "threads", "kv_blocks", "kv_block_size", "max_sequences",
/// "prompt_chunk", "speculate" and "prefix_cache".
tilefuse_status tilefuse_generator_create(const tilefuse_plan* plan, const tilefuse_option* options,
                                          tilefuse_generator** generator);
/// The options are "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty",
/// "presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs", "n", "guided" and, once for each,
/// "stop_token", "allowed_token" and "logit_bias", which is TOKEN=BIAS.
tilefuse_status tilefuse_generator_add(tilefuse_generator* generator, const int64_t* prompt, size_t length,
                                       const tilefuse_option* options, int64_t* sequence);
/// The same for an encoder-decoder, with a name for each of the encoder's inputs.
tilefuse_status tilefuse_generator_add_encoded(tilefuse_generator* generator, const int64_t* prompt,
                                               size_t length, const char* const* names,
                                               const tilefuse_tensor* inputs, size_t input_count,
                                               const tilefuse_option* options, int64_t* sequence);
/// A guided sequence may pick token t next if bit t % 32 of word t / 32 is set.
tilefuse_status tilefuse_generator_allow(tilefuse_generator* generator, int64_t sequence,
                                         const uint32_t* mask, size_t word_count);
tilefuse_status tilefuse_generator_cancel(tilefuse_generator* generator, int64_t sequence);
/// Gives 1 if every sequence has ended, and otherwise 0.
tilefuse_status tilefuse_generator_is_idle(const tilefuse_generator* generator, int* is_idle);
/// Runs the model once. The array belongs to the generator, until its next step. A sequence that the model
/// cannot run ends as TILEFUSE_FINISH_FAILED, and the step still succeeds.
tilefuse_status tilefuse_generator_step(tilefuse_generator* generator,
                                        const tilefuse_progress* const** progress, size_t* count);
void tilefuse_generator_free(tilefuse_generator* generator);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size)
