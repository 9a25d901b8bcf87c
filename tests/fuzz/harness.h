// What the fuzzers share. A finding is a crash, a sanitizer's report, a hang, or an exception that is not a
// refusal.
#pragma once

#include <functional>
#include <string_view>

#include "runtime/plan.h"
#include "tilefuse/error.h"

namespace tilefuse::fuzz {

// Each fuzzer defines this.
void try_input(std::string_view bytes);

void allowing_refusal(const std::function<void()>& body);

// Reports on a plan, and runs it on small inputs unless it asks for much work.
void exercise(const runtime::Shards& shards);

}  // namespace tilefuse::fuzz
