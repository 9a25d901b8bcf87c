#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tilefuse/element_type.h"

/// The release that these headers belong to.
#define TILEFUSE_VERSION "0.1.0"

namespace tilefuse {

/// The release of the library that is loaded.
std::string_view version();

/// The plan format that this release writes. It reads that one and all earlier ones.
int plan_format_version();

/// All that this release has.
std::vector<ElementType> element_types();

/// The instruction set that the CPU's kernels use here: "amx", "avx512bf16", "avx512vnni", "cascadelake",
/// "avx512", "avxvnni", "avx2", "sse2", "neoni8mm", "neondot", "neon" or "generic".
std::string_view instruction_set();

/// The optional modules that can be loaded here: "mpi" and "cuda". Later releases may add more.
std::vector<std::string> modules();

/// Whether plans for a target, such as "cuda", can run here. Finding that out starts the device's driver.
bool is_target_usable(std::string_view target);

}  // namespace tilefuse
