#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace tilefuse::cli {

using Json = nlohmann::ordered_json;

// Names from a model need not be valid UTF-8, but JSON must be.
inline void print_json(const Json& json) {
  fmt::println("{}", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace tilefuse::cli
