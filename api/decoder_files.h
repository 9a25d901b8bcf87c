// The files that lie beside an exported decoder.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "tilefuse/compile.h"

namespace tilefuse::api {

// Those that a plan needs to stand alone, by name. `model` is empty for one in memory.
std::map<std::string, std::string> read_text_files(const std::filesystem::path& model,
                                                   const CompileOptions& options);

// What config.json among them says that the model was trained for, if the plan can take text.
std::optional<int64_t> trained_context(const std::map<std::string, std::string>& files);
// The length past which config.json has LongRoPE take its long factors.
std::optional<int64_t> longrope_switch(const std::map<std::string, std::string>& files);

// Optimum's decoder_model_merged_int8.onnx, for one, goes with encoder_model_int8.onnx.
std::optional<std::filesystem::path> find_encoder(const std::filesystem::path& model,
                                                  const CompileOptions& options);

}  // namespace tilefuse::api
