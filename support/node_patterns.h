#pragma once

#include <fnmatch.h>

#include <string>

namespace tilefuse {

// Whether a shell pattern matches a node's whole name, or parts of it between slashes.
inline bool names(const std::string& pattern, const std::string& name) {
  const auto matches = [&](const std::string& whole) {
    return fnmatch(whole.c_str(), name.c_str(), FNM_LEADING_DIR) == 0;
  };
  return name == pattern || matches(pattern) || matches("*/" + pattern);
}

}  // namespace tilefuse
