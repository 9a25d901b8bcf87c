#pragma once

#include "generation/running/encoder.h"
#include "generation/running/runner.h"
#include "ir/decoder_ports.h"

namespace tilefuse::generation {

// Runs a decoder as it was exported, for one sequence at a time: each step's presents are the next one's
// pasts. One that has no past reads the whole sequence in every step.
class UnpagedRunner final : public Runner {
 public:
  UnpagedRunner(const std::shared_ptr<const runtime::Shards>& shards, const runtime::Device& device,
                const runtime::QueueOptions& options);

  // The batch has one entry, without drafts. It starts a sequence, or follows the last.
  std::expected<ir::TensorView, Error> run(Batch batch) override;
  const runtime::LocalRanks& ranks() const override { return ranks_; }

 private:
  int64_t kept_positions(int64_t past) const;
  ir::Tensor first_past(size_t input, const Source* source) const;
  ir::Tensor input_for(size_t input, int64_t past, int64_t end, const Source* source) const;
  // Gives the logits of the tokens from `past` up to `end`, as [tokens, vocabulary].
  std::expected<ir::Tensor, Error> run_tokens(int64_t past, int64_t end, const Source* source);

  const runtime::Plan& plan_;
  ir::DecoderPorts ports_;
  runtime::LocalRanks ranks_;
  std::vector<int64_t> tokens_;
  std::vector<ir::Tensor> pasts_;  // By input.
  ir::Tensor logits_;
};

}  // namespace tilefuse::generation
