#include "cli/npy.h"
#include "tests/fuzz/harness.h"

void tilefuse::fuzz::try_input(std::string_view bytes) { cli::parse_npy(bytes).cast(ElementType::kFloat64); }
