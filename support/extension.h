#pragma once

#include <strings.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace tilefuse {

// In any case. `extension` starts with its dot.
inline bool has_extension(const std::filesystem::path& path, std::string_view extension) {
  return strcasecmp(path.extension().c_str(), std::string(extension).c_str()) == 0;
}

}  // namespace tilefuse
