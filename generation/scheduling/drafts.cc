#include "generation/scheduling/drafts.h"

#include <algorithm>

namespace tilefuse::generation {

void append_drafts(std::vector<int64_t>& tokens, int64_t count) {
  // What follows a single token is too seldom the same again to repay the rows.
  constexpr int64_t kShortest = 2;
  constexpr int64_t kLongest = 8;
  const int64_t length = std::ssize(tokens);
  int64_t best = kShortest - 1;
  int64_t sequel = 0;
  // The longest match wins, and of equals the latest.
  for (int64_t end = length - 1; count > 0 && end > best && best < kLongest; --end) {
    int64_t matched = 0;
    while (matched < std::min(end, kLongest) && tokens[end - 1 - matched] == tokens[length - 1 - matched])
      ++matched;
    if (matched <= best) continue;
    best = matched;
    sequel = end;
  }
  // The copy may run into the drafts themselves, which continues a cycle.
  for (int64_t i = 0; sequel > 0 && i < count; ++i) tokens.push_back(tokens[sequel + i]);
}

}  // namespace tilefuse::generation
