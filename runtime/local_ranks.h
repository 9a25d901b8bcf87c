#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/session.h"
#include "runtime/stream.h"
#include "runtime/trace.h"

namespace tilefuse::runtime {

// Other inputs may still run after these: an index out of range, say, or more rows than memory holds.
inline bool is_fault_of_inputs(const Error& error) {
  return error.kind() == ErrorKind::kInvalidArgument || error.kind() == ErrorKind::kOutOfMemory;
}

// The ranks of a plan that one caller runs. With a communicator, that is its rank. Without, it is all that
// the plan has: the first on the caller's thread, and each of the others on a thread of its own.
class LocalRanks {
 public:
  LocalRanks(const std::shared_ptr<const Shards>& shards, const Device& device, const QueueOptions& options);

  // As for a Session.
  void check_inputs(std::span<const ir::TensorView> inputs) {
    members_.front().session->bind_symbols(inputs);
  }
  std::map<std::string, int64_t> sizes() const { return members_.front().session->sizes(); }
  std::span<const ir::Extents> output_shapes(std::span<const ir::TensorView> inputs);
  void bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs);
  // For a run that writes to its inputs, of which each rank here then needs its own.
  void bind_each(std::span<const std::vector<ir::TensorView>> inputs,
                 std::span<const ir::TensorView> outputs);
  // A failure ends the other ranks too. `traces` is empty, or has one for each rank here.
  void execute(std::span<Trace> traces = {});

  // Calls `bind`, and executes. Gives the error if the inputs were at fault, after which these ranks can run
  // again: ranks elsewhere stay connected, provided that they have all failed too. Throws any other error.
  std::optional<Error> try_run(const std::function<void()>& bind);

  // For a plan of several stages, which has no other ranks to wait for.
  void run(std::span<const ir::TensorView> inputs, const ir::Allocate& allocate) {
    members_.front().session->run(inputs, allocate);
  }

  void set_random_state(const ir::RandomState& state);
  // Throws in a forked child, if a run needs what a fork loses: other ranks, or a GPU. Call it before
  // anything else, since even a failure would take the ranks' locks.
  void check_process() const;

  // For what leads up to a run: if it fails, the ranks elsewhere are told not to wait.
  decltype(auto) guard(const auto& body) { return aborting_on_failure(outside_.get(), body); }
  // Aborts the ranks elsewhere, so that they do not wait for a run that has been skipped.
  void abort(std::string_view cause);

  std::shared_ptr<std::byte> allocate(size_t member, int64_t bytes) {
    return members_[member].session->allocate(bytes);
  }
  // Null unless there are ranks elsewhere.
  Communicator* outside_ranks() const {
    return outside_ && outside_->world().size > 1 ? outside_.get() : nullptr;
  }
  int first_rank() const { return members_.front().communicator->world().rank; }
  size_t size() const { return members_.size(); }

 private:
  struct Member {
    std::shared_ptr<Communicator> communicator;
    std::unique_ptr<Session> session;
    // Only for the members after the first. Their outputs equal the first's, and are never read.
    std::vector<GrowingBuffer> memory;
    std::vector<ir::TensorView> outputs;
    std::unique_ptr<Stream> thread;
  };

  void add_member(const std::shared_ptr<const Shards>& shards, const Device& device,
                  const QueueOptions& options);
  void bind_member(size_t index, std::span<const ir::TensorView> inputs,
                   std::span<const ir::TensorView> outputs);
  void reconnect();
  void require_all_ranks_failed(const Error& cause);

  std::vector<Member> members_;
  std::shared_ptr<Communicator> outside_;  // The caller's, if any.
  bool is_on_host_;
  uint32_t generation_;  // Of the process that made it.
};

}  // namespace tilefuse::runtime
