// A range of addresses of which only some parts ever get memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace tilefuse {

// They start on the boundary of a huge page, and may not be touched yet. Throws kOutOfMemory.
std::shared_ptr<std::byte> reserve_addresses(int64_t size);

// Puts memory behind some of them, from the boundary of a page on. Throws kOutOfMemory.
void commit_memory(std::span<std::byte> addresses);

}  // namespace tilefuse
