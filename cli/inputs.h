#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/ranks.h"
#include "cli/strings.h"

namespace tilefuse::cli {

// A tensor for each of a model's inputs, where one was given.
using GivenInputs = std::vector<std::optional<Tensor>>;

// Reads the values of `-i` flags. Narrows float64 to the model's float type, and converts integers that fit.
GivenInputs read_inputs(std::span<const std::string> flags, std::span<const TensorInfo> wanted,
                        Strings& strings);

// The same flags, for inputs whose names and types are not known here. A name ends at the first '='.
std::map<std::string, Tensor> read_named_inputs(std::span<const std::string> flags);

// Throws if any is missing.
std::vector<Tensor> require_all(const GivenInputs& given, std::span<const TensorInfo> wanted);

// `dims`, with a size for each symbol that it lacks: `batch` for one that leads an input of several
// axes, and a modest size for the rest.
Dims complete_dims(Dims dims, std::span<const TensorInfo> inputs, int64_t batch);

// Makes up what is missing, the same each time (floats normal, the rest 1), and says so on standard error.
std::vector<Tensor> read_or_make_up_inputs(const Rank& rank, const Plan& plan, int64_t batch);

// Throws if the plan is tensor-parallel and some rank has other inputs, as from a stale file on one host.
void require_same_on_all_ranks(const Rank& rank, const Plan& plan, std::span<const Tensor> inputs);

}  // namespace tilefuse::cli
