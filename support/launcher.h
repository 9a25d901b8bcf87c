// What the environment says of the launcher that has started this process, if one has.
#pragma once

#include <string_view>

namespace tilefuse {

// Whether it is Open MPI's mpirun, or another that speaks PMIx. Open MPI can join the jobs of no other.
bool is_under_pmix_launcher();

// Throws kRankFailure if any launcher has started this process as one of several. `need` says why it must
// then join them, as in "the plan has an all-reduce".
void refuse_to_run_alone(std::string_view need);

}  // namespace tilefuse
