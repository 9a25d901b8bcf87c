// The ways for ranks to reach each other.
#pragma once

#include <memory>
#include <vector>

#include "runtime/transport.h"

namespace tilefuse::runtime {

// One end for each of `ranks` threads of this process.
std::vector<std::unique_ptr<Transport>> connect_threads(int ranks);

// Whether the MPI module and its library can be loaded.
bool has_mpi_module();
// Loads the module, and joins all the processes of the job, each of which must make this call.
std::unique_ptr<Transport> connect_mpi(double timeout_seconds);

}  // namespace tilefuse::runtime
