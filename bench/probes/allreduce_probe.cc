// Times a bare MPI_Allreduce that sums floats, as `tilefuse bench` times a run, and prints the time as JSON.
//
//   mpirun -n RANKS allreduce_probe BYTES --seconds SECONDS

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kWarmUpShare = 0.2;
constexpr size_t kFewestCalls = 3;

// The median of single calls. Ranks must make the same number of them, so rank 0 says after each batch
// whether there is another.
double time_calls(const std::vector<float>& input, std::vector<float>& output, Seconds duration) {
  const int count = static_cast<int>(input.size());
  const Clock::time_point start = Clock::now();
  std::vector<double> times;
  for (int more = 1; more != 0;) {
    for (size_t left = std::max(kFewestCalls, times.size() / 8); left > 0; --left) {
      const Clock::time_point before = Clock::now();
      MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      times.push_back(Seconds(Clock::now() - before).count());
    }
    more = Clock::now() - start < duration;
    MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fputs("usage: allreduce_probe BYTES --seconds SECONDS\n", stderr);
    return 2;
  }
  const size_t bytes = std::stoull(argv[1]);
  const Seconds duration(std::stod(argv[3]));

  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const std::vector<float> input(bytes / sizeof(float), 1);
  std::vector<float> output(input.size());
  time_calls(input, output, kWarmUpShare * duration);
  const double median = time_calls(input, output, duration);
  if (rank == 0) std::printf("{\"median_seconds\": %g, \"bytes\": %zu}\n", median, bytes);
  MPI_Finalize();
}
