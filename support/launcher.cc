#include "support/launcher.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <string>

#include "support/error.h"

namespace tilefuse {
namespace {

struct Launcher {
  const char* size;  // The variable with the number of processes, if it sets one.
  const char* rank;  // The one with this process's number, from 0.
  // If not, a lone process cannot be told from the first of several, each on a host of its own.
  bool tells_size = true;
};

constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"};
constexpr Launcher kPmix{nullptr, "PMIX_RANK", false};
constexpr auto kOthers = std::to_array<Launcher>({
    {"PMI_SIZE", "PMI_RANK"},                        // MPICH, Intel MPI, and any other that speaks PMI
    {"MPI_LOCALNRANKS", "PMI_ID", false},            // MPICH with -pmi-port
    {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"},  // MVAPICH
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},  // A batch script has SLURM_NTASKS too, but is one process.
    {"FLUX_JOB_SIZE", "FLUX_TASK_RANK"},
    {"JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"},  // IBM's jsrun
    {"PALS_LOCAL_SIZE", "PALS_RANKID", false},     // HPE's mpiexec
    {nullptr, "ALPS_APP_PE", false},               // Cray's aprun
    {"WORLD_SIZE", "LOCAL_RANK"},                  // torchrun and DeepSpeed
    kPmix,
});

// The setting that shows that the launcher has started several processes, such as "PMI_SIZE=2".
std::optional<std::string> sign_of_several(const Launcher& launcher) {
  for (const auto& [variable, alone] : {std::pair(launcher.size, 1), std::pair(launcher.rank, 0)}) {
    const char* text = variable ? std::getenv(variable) : nullptr;
    if (const long value = text ? std::strtol(text, nullptr, 10) : alone; value > alone)
      return fmt::format("{}={}", variable, value);
  }
  return std::nullopt;
}

std::optional<std::string> sign_of_several() {
  // mpirun starts a job of its own, even from inside another launcher's.
  if (std::getenv(kOpenMpi.size)) return sign_of_several(kOpenMpi);
  for (const Launcher& launcher : kOthers) {
    if (std::optional<std::string> sign = sign_of_several(launcher)) return sign;
  }
  const auto tells_size = [](const Launcher& launcher) {
    return launcher.tells_size && std::getenv(launcher.size);
  };
  if (std::ranges::any_of(kOthers, tells_size)) return std::nullopt;
  for (const Launcher& launcher : kOthers) {
    if (!launcher.tells_size && std::getenv(launcher.rank))
      return fmt::format("{}=0, in a job of unknown size", launcher.rank);
  }
  return std::nullopt;
}

}  // namespace

bool is_under_pmix_launcher() { return std::getenv(kOpenMpi.size) || std::getenv(kPmix.rank); }

void refuse_to_run_alone(std::string_view need) {
  const std::optional<std::string> sign = sign_of_several();
  if (!sign) return;
  fail(ErrorKind::kRankFailure,
       "{}, but this process is one of several ({}) and has not joined the others; {}", need, *sign,
       is_under_pmix_launcher() ? "run it with the communicator of its MPI job"
                                : "start them with Open MPI's mpirun, or with srun --mpi=pmix");
}

}  // namespace tilefuse
