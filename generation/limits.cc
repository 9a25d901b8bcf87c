#include "generation/limits.h"

#include "generation/running/paged_runner.h"
#include "ir/decoder_ports.h"
#include "runtime/communicator.h"
#include "support/error.h"
#include "support/free_memory.h"

namespace tilefuse::generation {
namespace {

using Kind = StateInfo::Kind;

constexpr int64_t kLongestBlock = 1 << 17;
constexpr int64_t kMostDrafts = 256;
// A GPU's pool takes its memory at once.
constexpr int64_t kDevicePositions = 1 << 17;
// In a pool whose size was not chosen. Memory that only caches prefixes should not grow to half of the
// machine's.
constexpr int64_t kIdlePositions = 1 << 15;
// A sequence holds its state and a snapshot, and a step writes up to three more, or one for each draft.
constexpr int64_t kSlotsOfSequence = 5;

void check_options(const GeneratorOptions& options) {
  const auto check = [](std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      fail(ErrorKind::kInvalidArgument, "{} is {}, but must be from {} to {}", what, value, least, most);
  };
  check("the number of blocks", options.kv_blocks, 0, INT32_MAX);
  check("the size of a block", options.kv_block_size, 1, kLongestBlock);
  check("the number of sequences", options.max_sequences, 1, INT32_MAX);
  check("the size of a prompt's chunk", options.prompt_chunk, 1, INT32_MAX);
  check("the number of drafts", options.speculate, 0, kMostDrafts);
}

DecoderInfo undeclared_decoder(const ir::Signature& signature) {
  try {
    const ir::DecoderPorts ports = ir::DecoderPorts::of(signature);
    // Only the compiler can tell such a decoder from an encoder.
    if (!ports.has(ir::DecoderPorts::Role::kPast)) fail(ErrorKind::kUnsupported, "it has no past");
    return ports.unpaged(signature, "it was compiled without --paged-kv, or paged_kv in the library");
  } catch (const Error& error) {
    fail(ErrorKind::kInvalidArgument, "the plan has no paged cache, and is no decoder to generate from: {}",
         error.what());
  }
}

// Ranks must schedule alike, so all take the least.
int64_t agreed_free_memory(runtime::Communicator* ranks) {
  int64_t bytes = free_memory_bytes();
  if (!ranks || ranks->world().size == 1) return bytes;
  const auto handshake = runtime::Handshake::of(runtime::Handshake::kAnyPlan, "making a generator");
  for (const std::string& other : ranks->all_gather(handshake, fmt::to_string(bytes)))
    bytes = std::min<int64_t>(bytes, std::stoll(other));
  return bytes;
}

}  // namespace

Limits Limits::of(const runtime::Plan& plan, const std::optional<DecoderInfo>& declared,
                  const runtime::QueueOptions& queue, const GeneratorOptions& options) {
  const ir::Signature& signature = plan.signature;
  Limits limits{declared ? *declared : undeclared_decoder(signature)};
  check_options(options);
  const DecoderInfo& decoder = limits.decoder;
  const size_t logits = limits.is_paged() ? 0 : ir::logits_of(signature);
  const bool has_logits = logits < signature.outputs.size() && signature.outputs[logits].type.rank() > 0;
  limits.candidates = std::min(decoder.vocabulary,
                               has_logits ? signature.outputs[logits].type.shape.back().constant_term() : 0);
  if (!limits.is_paged()) {
    limits.scheduling = {.max_sequences = 1, .prompt_chunk = INT64_MAX, .speculate = 0};
    limits.layout.restart_length = decoder.restart_length;
    return limits;
  }

  limits.scheduling = {options.max_sequences, options.prompt_chunk, options.speculate};
  limits.unit_bytes = generation::unit_bytes(signature, decoder, options.kv_block_size);
  StateLayout& layout = limits.layout = {.block_size = options.kv_block_size,
                                         .has_paged = limits.unit_bytes.contains(Kind::kPaged),
                                         .has_written_once = limits.unit_bytes.contains(Kind::kWrittenOnce),
                                         .restart_length = decoder.restart_length};
  // A decoder's state also depends on its encoder's input.
  layout.reuses_prefixes = options.prefix_cache && !layout.has_written_once;
  for (const StateInfo& state : decoder.states)
    layout.window = std::max(layout.window, state.kind == Kind::kWindowed ? state.window : 0);

  const int64_t memory = agreed_free_memory(queue.communicator.get());
  int64_t block_bytes = 1;
  for (const auto& [kind, bytes] : limits.unit_bytes) {
    const int64_t each = kSlotsOfSequence + options.speculate;
    if (kind == Kind::kRecurrent)
      layout.slots =
          std::clamp(memory / 4 / std::max<int64_t>(bytes, 1), each, each * (options.max_sequences + 4));
    block_bytes += kind == Kind::kRecurrent ? 0 : bytes;
  }
  // An encoder's result may be longer than the decoder's context.
  const int64_t wanted =
      options.max_sequences *
      ceil_div(layout.has_written_once ? kDevicePositions : decoder.context, layout.block_size);
  const int64_t usual = plan.target == "cpu"
                            ? std::clamp<int64_t>(std::min(wanted, memory / 2 / block_bytes), 1, INT32_MAX)
                            : ceil_div(kDevicePositions, layout.block_size);
  layout.blocks = options.kv_blocks > 0 ? options.kv_blocks : usual;
  layout.idle_blocks =
      options.kv_blocks > 0 ? options.kv_blocks : ceil_div(kIdlePositions, layout.block_size);
  return limits;
}

}  // namespace tilefuse::generation
