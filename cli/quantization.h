// Samples to calibrate or compare on, and reports of what quantizing has cost.
#pragma once

#include <filesystem>
#include <span>

#include "tilefuse/compile.h"

namespace tilefuse::cli {

// Adds the sample in a .npz file, or those in all such files of a folder.
void read_samples(const std::filesystem::path& path, std::vector<Sample>& samples);

void print_quantization(const std::string& format, const Quantization& quantization);
void print_worst_layers(std::vector<QuantizedLayer> layers);
void print_divergence(const Divergence& divergence, SampleSource source);

}  // namespace tilefuse::cli
