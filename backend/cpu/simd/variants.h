#pragma once

#include <cstdint>
#include <map>

namespace tilefuse::cpu {

// A table of inner loops for each Highway target that it is compiled for. Better targets have lower numbers.
template <class Loops>
using Variants = std::map<int64_t, const Loops*>;

// `{HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}` gives the Variants of a source file's kLoops.
#define TILEFUSE_VARIANT(target, space) {target, &space::kLoops},  // NOLINT(bugprone-macro-parentheses)

}  // namespace tilefuse::cpu
