#pragma once

#include "calibration/executable.h"
#include "calibration/samples.h"
#include "tilefuse/quantization.h"

namespace tilefuse::calibration {

// Whether the model's judged output holds the logits of its own tokens.
bool predicts_tokens(const ir::Graph& model);

// Compares the judged outputs of a model and of a changed one, a sample at a time.
class DivergenceMeter {
 public:
  explicit DivergenceMeter(bool has_logits) : has_logits_(has_logits) {}

  // Outputs of different sizes, which follow from the data, are passed over.
  void add(const Sample& sample, const ir::Tensor& original, const ir::Tensor& changed);
  Divergence result() const;

 private:
  struct Sums {
    int64_t rows = 0;
    int64_t agreements = 0;
    int64_t predicted = 0;  // Rows whose next token is known.
    double squared_error = 0;
    double squared_norm = 0;
    double cosine = 0;
    double kl = 0;
    double surprisal = 0;
    double original_surprisal = 0;

    void operator+=(const Sums& more);
  };

  Sums of_row(std::span<const float> original, std::span<const float> changed,
              std::optional<int64_t> next) const;

  bool has_logits_;
  Sums sums_;
};

}  // namespace tilefuse::calibration
