// Runs a verb once for each rank: on threads, or as this process's part of an MPI job.
#pragma once

#include <functional>

#include "cli/verbs.h"
#include "tilefuse/session.h"

namespace tilefuse::cli {

// Whether the path holds the placeholder for a rank's number, so that each rank has its own file or folder.
bool names_rank(const std::filesystem::path& path);

struct Rank {
  Communicator communicator;
  const Arguments& given;
  Arguments arguments;  // With this rank's number in its paths.

  // Only the first rank prints results.
  bool is_first() const { return communicator.rank() == 0; }
  // Whether this rank writes to `path`, as given: all do if it has the placeholder, else only the first.
  bool writes(const std::filesystem::path& path) const { return is_first() || names_rank(path); }
  SessionOptions session_options() const;
};

// If any rank fails, they all do, with one message. Without --ranks or a launcher, there is one.
void for_each_rank(const Arguments& arguments, const std::function<void(const Rank&)>& body);

// The same with a plan, which the threads share if they can, and whose number of ranks is the default.
void for_each_rank(const Arguments& arguments, const std::function<Plan(const Arguments&)>& open,
                   const std::function<void(const Rank&, const Plan&)>& body);

}  // namespace tilefuse::cli
