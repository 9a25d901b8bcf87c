#include "tilefuse/generator.h"

#include <functional>
#include <tuple>

#include "api/running.h"
#include "generation/engine.h"
#include "support/error.h"

namespace tilefuse {

using generation::Engine;

struct Generator::Impl {
  template <class... Arguments>
  explicit Impl(const Arguments&... arguments) : engine_(std::make_unique<Engine>(arguments...)) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    if (mutex_.is_abandoned()) std::ignore = engine_.release();  // It may be in no state to be destroyed.
  }

  // Calls a member of the engine, one thread at a time.
  template <class Member, class... Arguments>
  auto call(Member member, Arguments&&... arguments) {
    const std::scoped_lock lock(mutex_);
    if (mutex_.is_abandoned()) {
      fail(ErrorKind::kInvalidArgument,
           "another thread was using the generator when the process forked; make another in this process");
    }
    return std::invoke(member, *engine_, std::forward<Arguments>(arguments)...);
  }

 private:
  ForkSafeMutex mutex_;
  std::unique_ptr<Engine> engine_;
};

Generator::Generator(const Plan& plan, const GeneratorOptions& options) {
  const auto [shards, queue] = api::Launch::of(plan, options.session);
  impl_ = std::make_unique<Impl>(shards, api::find_device(shards->front().target), queue, options);
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

int64_t Generator::vocabulary_size() const { return impl_->call(&Engine::vocabulary_size); }
int64_t Generator::context_length() const { return impl_->call(&Engine::context_length); }
int64_t Generator::add(Request request) { return impl_->call(&Engine::add, std::move(request)); }
void Generator::cancel(int64_t sequence) { impl_->call(&Engine::cancel, sequence); }
bool Generator::is_idle() const { return impl_->call(&Engine::is_idle); }
std::vector<Progress> Generator::step() { return impl_->call(&Engine::step); }
GeneratorStatistics Generator::statistics() const { return impl_->call(&Engine::statistics); }

}  // namespace tilefuse
