#pragma once

#include "generation/limits.h"

namespace tilefuse::generation {

// Throws kInvalidArgument for a request that can never be met. Gives the number of its new tokens.
int64_t check_request(const Request& request, const Limits& limits);

// For ranks to compare their requests by.
uint64_t fingerprint_of(const Request& request);

}  // namespace tilefuse::generation
