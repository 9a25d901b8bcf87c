#include "cli/ranks.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "cli/display.h"
#include "support/error.h"
#include "support/launcher.h"

namespace tilefuse::cli {
namespace {

using Body = std::function<void(const Rank&)>;
using Seconds = std::chrono::duration<double>;

constexpr std::string_view kPlaceholder = "{rank}";

std::string with_rank(std::string text, int rank) {
  for (size_t at = 0; (at = text.find(kPlaceholder, at)) != std::string::npos;)
    text.replace(at, kPlaceholder.size(), fmt::to_string(rank));
  return text;
}

bool has_own_plan(const Arguments& arguments) {
  return names_rank(arguments.file) || names_rank(arguments.plan);
}

void run_as_rank(const Communicator& communicator, const Arguments& given, const Body& body) {
  Rank rank{communicator, given, given};
  Arguments& own = rank.arguments;
  for (std::filesystem::path* path : {&own.file, &own.plan, &own.output, &own.trace})
    *path = with_rank(*path, communicator.rank());
  for (std::string& input : own.inputs) input = with_rank(input, communicator.rank());
  if (communicator.size() == 1) return body(rank);
  try {
    body(rank);
    communicator.barrier("the end");
  } catch (const std::exception& error) {
    throw communicator.abort(message_of(error));
  }
}

// For when some thread cannot be brought back, so that nothing may be unwound.
[[noreturn]] void give_up(std::string_view message) { std::_Exit(complain(message)); }

void run_on_threads(int ranks, const Arguments& arguments, const Body& body) {
  const std::vector<Communicator> communicators = Communicator::for_threads(ranks, arguments.communicator);
  if (ranks == 1) return run_as_rank(communicators.front(), arguments, body);

  std::mutex mutex;
  std::condition_variable changed;
  int running = ranks;
  std::optional<Error> failure;
  std::vector<std::jthread> threads;
  for (const Communicator& communicator : communicators) {
    try {
      threads.emplace_back([&] {
        std::optional<Error> own;
        try {
          run_as_rank(communicator, arguments, body);
        } catch (const Error& error) {
          own = error;
        }
        const std::scoped_lock lock(mutex);
        if (!failure) failure = own;
        --running;
        changed.notify_one();
      });
    } catch (const std::system_error& error) {
      throw communicator.abort(fmt::format("cannot start its thread: {}", error.what()));
    }
  }

  // The others learn of a failure at their next collective, which one that has stalled never reaches.
  constexpr Seconds kGrace{1};
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return running == 0 || failure; });
  if (!changed.wait_for(lock, kGrace, [&] { return running == 0; })) give_up(failure->what());
  if (failure) throw Error(*failure);
}

bool has_rank_in_any_path(const Arguments& arguments) {
  return has_own_plan(arguments) || names_rank(arguments.output) || names_rank(arguments.trace) ||
         std::ranges::any_of(arguments.inputs, names_rank);
}

void launch(const Arguments& arguments, int usual_ranks, const Body& body) {
  if (!Communicator::is_under_launcher()) {
    // Under a launcher that cannot be joined, each process would take itself for the whole job.
    if (!arguments.ranks && usual_ranks > 1)
      refuse_to_run_alone(fmt::format("the plan is for {} ranks", usual_ranks));
    if (!arguments.ranks && has_rank_in_any_path(arguments)) refuse_to_run_alone("a path has {rank} in it");
    return run_on_threads(arguments.ranks.value_or(usual_ranks), arguments, body);
  }
  std::signal(SIGPIPE, SIG_IGN);  // A write to a rank that has gone must not cut off the message about it.
  run_as_rank(Communicator::for_mpi(arguments.communicator), arguments, [&](const Rank& rank) {
    const int started = rank.communicator.size();
    if (arguments.ranks.value_or(started) != started)
      fail(ErrorKind::kInvalidArgument, "--ranks is {}, but the launcher has started {}", *arguments.ranks,
           started);
    body(rank);
  });
}

}  // namespace

bool names_rank(const std::filesystem::path& path) { return path.string().contains(kPlaceholder); }

SessionOptions Rank::session_options() const {
  return {arguments.threads, communicator, has_own_plan(given)};
}

void for_each_rank(const Arguments& arguments, const Body& body) { launch(arguments, 1, body); }

void for_each_rank(const Arguments& arguments, const std::function<Plan(const Arguments&)>& open,
                   const std::function<void(const Rank&, const Plan&)>& body) {
  if (Communicator::is_under_launcher() || has_own_plan(arguments))
    return launch(arguments, 1, [&](const Rank& rank) { body(rank, open(rank.arguments)); });
  const Plan plan = open(arguments);
  launch(arguments, plan.ranks(), [&](const Rank& rank) { body(rank, plan); });
}

}  // namespace tilefuse::cli
