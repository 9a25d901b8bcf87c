#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tilefuse::frontend {

// Numbers strings in the order in which they come.
class StringTable {
 public:
  int64_t intern(std::string_view text) {
    const auto [entry, is_new] = ids_.emplace(text, std::ssize(strings_));
    if (is_new) strings_.emplace_back(text);
    return entry->second;
  }
  const std::vector<std::string>& strings() const { return strings_; }

 private:
  std::vector<std::string> strings_;
  std::map<std::string, int64_t, std::less<>> ids_;
};

}  // namespace tilefuse::frontend
