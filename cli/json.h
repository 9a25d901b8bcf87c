#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace tilefuse::cli {

using Json = nlohmann::ordered_json;

// Names from a model need not be valid UTF-8, but JSON must be.
inline std::string format_json(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

inline void print_json(const Json& json) { fmt::println("{}", format_json(json, 2)); }

}  // namespace tilefuse::cli
