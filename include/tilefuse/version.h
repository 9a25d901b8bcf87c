#pragma once

#include <string>
#include <string_view>
#include <vector>

/// The release that these headers belong to.
#define TILEFUSE_VERSION "0.1.0"

namespace tilefuse {

/// The release of the library that is loaded.
std::string_view version();

/// The plan format that this release writes. It reads that one and all earlier ones.
int plan_format_version();

/// The instruction set that the CPU's kernels use here: "avx512vnni", "avx512", "avx2", "sse2", "neondot",
/// "neon" or "generic".
std::string_view instruction_set();

/// The optional modules that can be loaded here: "mpi" and "cuda". Later releases may add more.
std::vector<std::string> modules();

}  // namespace tilefuse
