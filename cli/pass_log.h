#pragma once

#include <string>
#include <vector>

#include "tilefuse/compile.h"

namespace tilefuse::cli {

// What --print-after and --time-passes show.
class PassLog {
 public:
  explicit PassLog(std::vector<std::string> printed) : printed_(std::move(printed)) {}

  // Prints the graph at once, so that it is there even if a later pass fails.
  void add(const PassReport& report);
  // Throws for a name that was asked for, but that no pass had.
  void check_names() const;
  void print_times() const;

 private:
  struct Total {
    std::string stage;
    std::string pass;
    int runs = 0;
    double seconds = 0;
  };

  std::vector<std::string> printed_;
  std::vector<Total> totals_;  // In the order of their first runs.
};

}  // namespace tilefuse::cli
