#include "tests/ranks/ranks.h"

#include <cstdlib>
#include <thread>

namespace tilefuse::test {
namespace {

const Communicator& job() {
  static const Communicator communicator = Communicator::for_mpi({.timeout_seconds = 60});
  return communicator;
}

void run_rank(const Communicator& communicator, const RankBody& body) {
  try {
    body(communicator);
  } catch (const std::exception& error) {
    ADD_FAILURE() << communicator.abort(error.what()).what();
  }
}

}  // namespace

void on_threads(int ranks, const RankBody& body, const CommunicatorOptions& options) {
  std::vector<std::jthread> threads;
  for (Communicator& communicator : Communicator::for_threads(ranks, options))
    threads.emplace_back(run_rank, std::move(communicator), body);
}

std::vector<int> world_sizes() {
  return Communicator::is_under_launcher() ? std::vector{job().size()} : std::vector{1, 2, 3, 8};
}

void on_ranks(int ranks, const RankBody& body) {
  Communicator::is_under_launcher() ? run_rank(job(), body) : on_threads(ranks, body);
}

SessionOptions options_for(const std::optional<Communicator>& communicator) {
  const char* threads = std::getenv("TILEFUSE_TEST_THREADS");
  return {threads ? std::stoi(threads) : 1, communicator};
}

void copy_into(const Tensor& to, const Tensor& from) { std::ranges::copy(from.bytes(), to.bytes().begin()); }

}  // namespace tilefuse::test
