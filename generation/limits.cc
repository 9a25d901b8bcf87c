#include "generation/limits.h"

#include <ranges>

#include "generation/running/paged_runner.h"
#include "ir/decoder_ports.h"
#include "runtime/accelerator.h"
#include "runtime/communicator.h"
#include "support/error.h"
#include "support/free_memory.h"

namespace tilefuse::generation {
namespace {

using Kind = StateInfo::Kind;

constexpr int64_t kLongestBlock = 1 << 17;
constexpr int64_t kMostDrafts = 256;
// An encoder's result may be longer than the decoder's context.
constexpr int64_t kSourcePositions = 1 << 17;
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

// What the GPUs have left for each of the ranks here, once a run has uploaded the weights.
int64_t free_gpu_memory(const runtime::Shards& shards, const runtime::DiscreteDevice& device,
                        const runtime::Communicator* ranks) {
  struct Load {
    int64_t free = 0;
    int64_t weights = 0;
    int64_t ranks = 0;
  };
  std::map<int, Load> gpus;
  const int first = ranks ? ranks->world().rank : 0;
  for (int rank = first; rank < first + (ranks ? 1 : std::ssize(shards)); ++rank) {
    const std::unique_ptr<runtime::Accelerator> gpu = device.open(rank);
    Load& load = gpus[gpu->ordinal()];
    load.free = gpu->free_bytes();
    for (const auto weight : runtime::distinct_weights({&runtime::shard_of(shards, rank), 1}))
      load.weights += std::ssize(weight);
    ++load.ranks;
  }
  // Weights that do not fit are there already, for another session, or else the first run will say so.
  const auto share_of = [](const Load& load) {
    return (load.free > load.weights ? load.free - load.weights : load.free) / load.ranks;
  };
  return std::ranges::min(gpus | std::views::values | std::views::transform(share_of));
}

// Ranks must schedule alike, so all take the least.
int64_t agree_on_least(int64_t bytes, runtime::Communicator* ranks) {
  if (!ranks || ranks->world().size == 1) return bytes;
  const auto handshake = runtime::Handshake::of(runtime::Handshake::kAnyPlan, "making a generator");
  for (const std::string& other : ranks->all_gather(handshake, fmt::to_string(bytes)))
    bytes = std::min<int64_t>(bytes, std::stoll(other));
  return bytes;
}

}  // namespace

Limits Limits::of(const runtime::Shards& shards, const std::optional<DecoderInfo>& declared,
                  const runtime::Device& device, const runtime::QueueOptions& queue,
                  const GeneratorOptions& options) {
  const ir::Signature& signature = shards.front().signature;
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

  const runtime::DiscreteDevice* discrete = runtime::as_discrete(device);
  runtime::Communicator* ranks = queue.communicator.get();
  const int64_t memory =
      agree_on_least(discrete ? free_gpu_memory(shards, *discrete, ranks) : free_memory_bytes(), ranks);
  int64_t block_bytes = 1;
  for (const auto& [kind, bytes] : limits.unit_bytes) {
    const int64_t each = kSlotsOfSequence + options.speculate;
    if (kind == Kind::kRecurrent)
      layout.slots =
          std::clamp(memory / 4 / std::max<int64_t>(bytes, 1), each, each * (options.max_sequences + 4));
    block_bytes += kind == Kind::kRecurrent ? 0 : bytes;
  }
  const int64_t wanted =
      options.max_sequences *
      ceil_div(layout.has_written_once ? kSourcePositions : decoder.context, layout.block_size);
  const int64_t usual = std::clamp<int64_t>(std::min(wanted, memory / 2 / block_bytes), 1, INT32_MAX);
  layout.blocks = options.kv_blocks > 0 ? options.kv_blocks : usual;
  // A GPU's pool takes all its memory at once.
  layout.idle_blocks =
      options.kv_blocks > 0 || discrete ? layout.blocks : ceil_div(kIdlePositions, layout.block_size);
  return limits;
}

}  // namespace tilefuse::generation
