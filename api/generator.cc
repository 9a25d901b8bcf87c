#include "tilefuse/generator.h"

#include "api/running.h"
#include "generation/engine.h"

namespace tilefuse {

struct Generator::Impl : generation::Engine {
  using Engine::Engine;
};

Generator::Generator(const Plan& plan, const GeneratorOptions& options) {
  const auto [shards, queue] = api::Launch::of(plan, options.session);
  impl_ = std::make_unique<Impl>(shards, api::find_device(shards->front().target), queue, options);
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

int64_t Generator::vocabulary_size() const { return impl_->vocabulary_size(); }
int64_t Generator::context_length() const { return impl_->context_length(); }
int64_t Generator::add(Request request) { return impl_->add(std::move(request)); }
void Generator::cancel(int64_t sequence) { impl_->cancel(sequence); }
bool Generator::is_idle() const { return impl_->is_idle(); }
std::vector<Progress> Generator::step() { return impl_->step(); }
GeneratorStatistics Generator::statistics() const { return impl_->statistics(); }

}  // namespace tilefuse
