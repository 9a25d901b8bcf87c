#include "api/decoder_files.h"

#include <array>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::api {
namespace {

using std::filesystem::path;

constexpr std::array kTextFiles{
    "tokenizer.json",          "tokenizer_config.json", "chat_template.jinja",    "chat_template.json",
    "special_tokens_map.json", "added_tokens.json",     "generation_config.json", "config.json"};
constexpr std::array kRopeSettings{"rope_scaling", "rope_parameters"};

bool is_file(const path& file) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(file, ignored);
}

std::map<std::string, std::string> read_from(const path& folder) {
  std::map<std::string, std::string> files;
  for (const char* name : kTextFiles) {
    if (is_file(folder / name)) files[name] = read_file(folder / name).text();
  }
  return files;
}

// Anything but an object has no members.
nlohmann::json config_of(const std::map<std::string, std::string>& files) {
  const auto text = files.find("config.json");
  return text == files.end() ? nullptr
                             : nlohmann::json::parse(text->second, nullptr, /*allow_exceptions=*/false);
}

std::optional<int64_t> length_in(const nlohmann::json& object, const char* name) {
  const auto length = object.find(name);
  if (length == object.end() || !length->is_number_unsigned() || *length < 2) return std::nullopt;
  return std::min<uint64_t>(length->get<uint64_t>(), INT32_MAX);
}

}  // namespace

std::map<std::string, std::string> read_text_files(const path& model, const CompileOptions& options) {
  if (!options.tokenizer_folder.empty()) {
    std::map<std::string, std::string> files = read_from(options.tokenizer_folder);
    if (files.empty())
      fail(ErrorKind::kInvalidArgument, "{} holds no tokenizer.json, and no config.json",
           quote(options.tokenizer_folder.string()));
    return files;
  }
  std::vector<path> folders;
  if (!options.model.data_folder.empty()) folders.push_back(options.model.data_folder);
  if (!model.empty()) folders.push_back(std::filesystem::absolute(model).parent_path());
  // On the hub, the ONNX files have a folder of their own.
  if (!model.empty() && folders.back().filename() == "onnx") folders.push_back(folders.back().parent_path());
  std::map<std::string, std::string> files;
  for (const path& folder : folders) files.merge(read_from(folder));
  return files;
}

std::optional<int64_t> trained_context(const std::map<std::string, std::string>& files) {
  if (!files.contains("tokenizer.json")) return std::nullopt;
  const nlohmann::json config = config_of(files);
  // Scaled positions may reach further.
  for (const char* name : kRopeSettings) {
    if (config.contains(name) && config[name].contains("factor")) return std::nullopt;
  }
  return length_in(config, "max_position_embeddings");
}

std::optional<int64_t> longrope_switch(const std::map<std::string, std::string>& files) {
  constexpr const char* kName = "original_max_position_embeddings";
  const nlohmann::json config = config_of(files);
  for (const char* name : kRopeSettings) {
    if (config.contains(name) && config[name].contains("long_factor"))
      return length_in(config, kName).or_else([&] { return length_in(config[name], kName); });
  }
  return std::nullopt;
}

std::optional<path> find_encoder(const path& model, const CompileOptions& options) {
  if (!options.encoder.empty()) return options.encoder;
  const std::string name = model.filename().string();
  for (const std::string_view stem : {"decoder_model_merged", "decoder_model"}) {
    if (!name.starts_with(stem)) continue;
    const path encoder = model.parent_path() / ("encoder_model" + name.substr(stem.size()));
    return is_file(encoder) ? std::optional(encoder) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace tilefuse::api
