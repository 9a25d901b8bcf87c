#pragma once

#include <functional>
#include <vector>

#include "tests/testing.h"

namespace tilefuse::test {

using RankBody = std::function<void(const Communicator&)>;

// Runs `body` on a thread for each rank. What it throws fails the test.
void on_threads(int ranks, const RankBody& body, const CommunicatorOptions& options = {});

// The numbers of ranks to try: a few, or under mpirun that of the job.
std::vector<int> world_sizes();
// As on_threads, or under mpirun as this process's rank.
void on_ranks(int ranks, const RankBody& body);

// One for each rank, unless TILEFUSE_TEST_THREADS asks for more. ThreadSanitizer cannot see into TBB.
SessionOptions options_for(const std::optional<Communicator>& communicator);

void copy_into(const Tensor& to, const Tensor& from);

}  // namespace tilefuse::test
