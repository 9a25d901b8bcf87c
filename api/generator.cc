#include "tilefuse/generator.h"

#include <atomic>
#include <tuple>

#include "api/running.h"
#include "generation/engine.h"
#include "generation/streams.h"
#include "support/error.h"

namespace tilefuse {
namespace {

// The stream of the sequences from Generator::add.
constexpr int64_t kOwnStream = 0;

}  // namespace

using generation::Streams;

struct Generator::Impl {
  Impl(const Plan& plan, const api::Launch& launch, const GeneratorOptions& options)
      : streams_(std::make_unique<Streams>(std::make_unique<generation::Engine>(
            launch.shards, plan.model().decoder, api::find_device(plan.target()), launch.queue, options))) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    if (is_lost()) std::ignore = streams_.release();  // It may be in no state to be destroyed.
  }

  // Gives access to the streams until the end of the full expression.
  class Turn {
   public:
    Turn(std::unique_lock<ForkSafeMutex> lock, Streams& streams)
        : lock_(std::move(lock)), streams_(streams) {}
    Streams* operator->() const { return &streams_; }

   private:
    std::unique_lock<ForkSafeMutex> lock_;
    Streams& streams_;
  };

  // A thread holds `next_in_line_` while it waits for `mutex_`. Without that, one that steps in a loop would
  // take `mutex_` again at once, and starve the others.
  Turn take_turn() {
    const std::scoped_lock next(next_in_line_);
    std::unique_lock lock(mutex_);
    if (is_lost()) {
      fail(ErrorKind::kInvalidArgument,
           "another thread was using the generator when the process forked; make another in this process");
    }
    return {std::move(lock), *streams_};
  }

  bool is_lost() const { return mutex_.is_abandoned(); }
  // These never change, so they need no turn.
  const generation::Limits& limits() const { return streams_->engine().limits(); }

  std::atomic<int64_t> last_stream = kOwnStream;

 private:
  ForkSafeMutex next_in_line_;
  ForkSafeMutex mutex_;
  std::unique_ptr<Streams> streams_;
};

Generator::Generator(const Plan& plan, const GeneratorOptions& options)
    : impl_(std::make_shared<Impl>(plan, api::Launch::of(plan, options.session), options)) {}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

int64_t Generator::vocabulary_size() const { return impl_->limits().decoder.vocabulary; }
int64_t Generator::context_length() const { return impl_->limits().longest_sequence(); }
const std::string& Generator::unpaged_reason() const { return impl_->limits().decoder.unpaged_reason; }
bool Generator::takes_encoder_inputs() const { return impl_->limits().takes_encoder_inputs; }

int64_t Generator::add(Request request) { return impl_->take_turn()->add(kOwnStream, std::move(request)); }
void Generator::cancel(int64_t sequence) { impl_->take_turn()->cancel(kOwnStream, sequence); }
void Generator::allow(int64_t sequence, std::span<const uint32_t> mask) {
  impl_->take_turn()->engine().allow(sequence, mask);
}

bool Generator::is_idle() const {
  const Impl::Turn streams = impl_->take_turn();
  return streams->engine().is_idle() && streams->is_idle(kOwnStream);
}

std::vector<Progress> Generator::step() {
  const Impl::Turn streams = impl_->take_turn();
  streams->advance(kOwnStream);
  return streams->read(kOwnStream);
}

Generator::Stream Generator::open_stream() { return {impl_, ++impl_->last_stream}; }
GeneratorStatistics Generator::statistics() const { return impl_->take_turn()->engine().statistics(); }

// NOLINTNEXTLINE(bugprone-exception-escape): only a lost generator would throw.
Generator::Stream::~Stream() { cancel_all(); }

int64_t Generator::Stream::add(Request request) {
  const Impl::Turn streams = impl_->take_turn();
  is_used_ = true;
  return streams->add(number_, std::move(request));
}

void Generator::Stream::cancel(int64_t sequence) { impl_->take_turn()->cancel(number_, sequence); }

void Generator::Stream::cancel_all() {
  // A forked child drops the streams of its parent's threads.
  if (impl_ && std::exchange(is_used_, false) && !impl_->is_lost()) impl_->take_turn()->cancel_all(number_);
}

bool Generator::Stream::is_idle() const { return impl_->take_turn()->is_idle(number_); }
void Generator::Stream::advance() { impl_->take_turn()->advance(number_); }
std::vector<Progress> Generator::Stream::read() { return impl_->take_turn()->read(number_); }

}  // namespace tilefuse
