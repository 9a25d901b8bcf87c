#include "runtime/local_ranks.h"

#include <exception>
#include <limits>
#include <ranges>

#include "runtime/transports.h"
#include "support/error.h"
#include "support/forks.h"

namespace tilefuse::runtime {
namespace {

constexpr int kMaxThreads = 4096;
// Long enough to bridge the gap between two runs of a loop.
constexpr std::chrono::microseconds kPatience{200};

// Of the failures of several ranks, keeps one that is no mere echo of another.
class RootCause {
 public:
  void catch_from(const auto& body) {
    try {
      body();
    } catch (const Error& error) {
      if (!exception_ || error.kind() != ErrorKind::kRankFailure) exception_ = std::current_exception();
    } catch (...) {
      exception_ = std::current_exception();
    }
  }

  const std::exception_ptr& exception() const { return exception_; }

 private:
  std::exception_ptr exception_;
};

}  // namespace

LocalRanks::LocalRanks(const std::shared_ptr<const Shards>& shards, const Device& device,
                       const QueueOptions& options)
    : outside_(options.communicator), is_on_host_(&device.host() == &device), generation_(fork_generation()) {
  const auto ranks = static_cast<int>(shards->size());
  if (!outside_) {
    // Threads that the caller has to wait for in any case need no deadline.
    constexpr Communicator::Seconds kForever{std::numeric_limits<double>::infinity()};
    for (std::unique_ptr<Transport>& end : connect_threads(ranks))
      add_member(shards, device, {options.threads, std::make_shared<Communicator>(std::move(end), kForever)});
    return;
  }
  guard([&] {
    const int given = outside_->world().size;
    if (ranks > 1 && ranks != given)
      fail(ErrorKind::kInvalidArgument, "the plan is for {} ranks, but is run on {}", ranks, given);
    add_member(shards, device, options);
  });
}

void LocalRanks::add_member(const std::shared_ptr<const Shards>& shards, const Device& device,
                            const QueueOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(ErrorKind::kInvalidArgument, "the number of threads is {}, but must be from 0 to {}",
         options.threads, kMaxThreads);
  }
  const Plan& plan = shard_of(*shards, options.communicator->world().rank);
  Member& member = members_.emplace_back(options.communicator);
  member.session = std::make_unique<Session>(std::shared_ptr<const Plan>(shards, &plan), device, options);
  if (members_.size() == 1) return;
  member.memory.resize(plan.outputs.size());
  member.thread = std::make_unique<Stream>(kPatience);
}

std::span<const ir::Extents> LocalRanks::output_shapes(std::span<const ir::TensorView> inputs) {
  return members_.front().session->output_shapes(inputs);
}

void LocalRanks::bind_member(size_t index, std::span<const ir::TensorView> inputs,
                             std::span<const ir::TensorView> outputs) {
  Member& member = members_[index];
  if (index == 0) return member.session->bind(inputs, outputs);
  member.outputs.assign(outputs.begin(), outputs.end());
  for (auto [output, memory] : std::views::zip(member.outputs, member.memory))
    output.data = memory.reserve(ir::byte_count(output.type, output.shape));
  member.session->bind(inputs, member.outputs);
}

void LocalRanks::bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs) {
  for (size_t index = 0; index < size(); ++index) bind_member(index, inputs, outputs);
  if (size() > 1 && members_.front().session->writes_inputs()) {
    fail(ErrorKind::kInvalidArgument,
         "the run writes to its inputs, so its {} ranks cannot share them; give each a session with a "
         "communicator",
         size());
  }
}

void LocalRanks::bind_each(std::span<const std::vector<ir::TensorView>> inputs,
                           std::span<const ir::TensorView> outputs) {
  for (size_t index = 0; index < size(); ++index) bind_member(index, inputs[index], outputs);
}

void LocalRanks::execute(std::span<Trace> traces) {
  const auto task_of = [&](size_t index) {
    return [others = members_[index].communicator.get(), session = members_[index].session.get(),
            trace = traces.empty() ? nullptr : &traces[index]] {
      aborting_on_failure(others, [&] { session->execute(trace); });
    };
  };
  if (size() == 1) return task_of(0)();

  for (size_t index = 1; index < size(); ++index) members_[index].thread->enqueue(task_of(index));
  RootCause cause;
  cause.catch_from(task_of(0));
  for (const Member& follower : members_ | std::views::drop(1))
    cause.catch_from([&] { follower.thread->finish(); });
  if (!cause.exception()) return;
  reconnect();
  std::rethrow_exception(cause.exception());
}

std::optional<Error> LocalRanks::try_run(const std::function<void()>& bind) {
  return guard([&]() -> std::optional<Error> {
    try {
      bind();
      outside_ ? members_.front().session->execute() : execute();
      return std::nullopt;
    } catch (const Error& error) {
      if (!is_fault_of_inputs(error)) throw;
      if (outside_ranks()) require_all_ranks_failed(error);
      return error;
    }
  });
}

// Ranks that fail between the same two collectives meet here, and are in step again. A rank that has not
// failed is at a collective instead, and that disagreement ends them all.
void LocalRanks::require_all_ranks_failed(const Error& cause) {
  try {
    outside_->exchange(Handshake::of(Handshake::kAnyPlan, "giving up a run that has failed"),
                       std::vector<Transfer>(outside_->world().size));
  } catch (const Error& error) {
    fail(error.kind(), "rank {} failed: {}; {}", first_rank(), cause.what(), error.what());
  }
}

void LocalRanks::set_random_state(const ir::RandomState& state) {
  for (const Member& member : members_) member.session->set_random_state(state);
}

void LocalRanks::check_process() const {
  if (generation_ == fork_generation() || (size() == 1 && !outside_ranks() && is_on_host_)) return;
  fail(ErrorKind::kInvalidArgument,
       "a session or generator {} does not survive a fork; make another in this process",
       is_on_host_ ? "with ranks" : "on a GPU");
}

void LocalRanks::reconnect() {
  std::vector<std::unique_ptr<Transport>> ends = connect_threads(static_cast<int>(size()));
  for (auto [member, end] : std::views::zip(members_, ends)) member.communicator->reconnect(std::move(end));
}

void LocalRanks::abort(std::string_view cause) {
  if (outside_ranks()) outside_->abort(cause);
}

}  // namespace tilefuse::runtime
