// Captures the all-reduce of models/all_reduce.onnxtxt once, and replays it on a queue with new contents.
// It runs as four threads, or as one rank of a job under mpirun.
#include <algorithm>
#include <future>
#include <iostream>
#include <vector>

#include "tilefuse/compile.h"
#include "tilefuse/queue.h"

namespace {

void run_rank(const tilefuse::Plan& plan, const tilefuse::Communicator& communicator) {
  tilefuse::Session session(plan, {.communicator = communicator});
  const std::vector inputs{tilefuse::Tensor(tilefuse::ElementType::kFloat32, {1024})};
  const std::vector outputs = session.allocate_outputs(inputs);
  const tilefuse::Capture capture = session.capture(inputs, outputs);

  tilefuse::Queue queue;
  for (int turn = 1; turn <= 3; ++turn) {
    std::ranges::fill(inputs[0].elements<float>(), static_cast<float>(turn * (communicator.rank() + 1)));
    const tilefuse::Event done = queue.replay(capture);
    // This thread is free until it needs the result.
    done.wait();
    if (communicator.rank() > 0) continue;
    std::cout << "replay " << turn << ": " << turn << " * (1 + ... + " << communicator.size()
              << ") = " << outputs[0].elements<float>()[0] << '\n';
  }
}

}  // namespace

int main() try {
  using tilefuse::Communicator;
  const tilefuse::Plan plan = tilefuse::compile("models/all_reduce.onnxtxt");
  std::vector<std::future<void>> ranks;
  for (const Communicator& communicator : Communicator::is_under_launcher()
                                              ? std::vector{Communicator::for_mpi()}
                                              : Communicator::for_threads(4)) {
    ranks.push_back(std::async(std::launch::async, run_rank, plan, communicator));
  }
  for (std::future<void>& rank : ranks) rank.get();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
