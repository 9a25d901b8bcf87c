// Runs a verb once for each rank: on threads, or as this process's part of an MPI job.
#pragma once

#include <functional>

#include "cli/verbs.h"
#include "tilefuse/session.h"

namespace tilefuse::cli {

// Whether the ranks each have a file or folder of their own by this name.
bool names_rank(const std::filesystem::path& path);

struct Rank {
  Communicator communicator;
  const Arguments& given;
  Arguments arguments;  // With this rank's number in its paths.

  // The first speaks for all.
  bool is_first() const { return communicator.rank() == 0; }
  // Whether it writes to this path, as given: each does to one of its own, and otherwise only the first.
  bool writes(const std::filesystem::path& path) const { return is_first() || names_rank(path); }
  SessionOptions session_options() const;
};

// If any rank fails, they all do, with one message. Without --ranks or a launcher, there is one.
void for_each_rank(const Arguments& arguments, const std::function<void(const Rank&)>& body);

// The same with a plan, which the threads share if they can, and whose number of ranks is the default.
void for_each_rank(const Arguments& arguments, const std::function<Plan(const Arguments&)>& open,
                   const std::function<void(const Rank&, const Plan&)>& body);

}  // namespace tilefuse::cli
