#include "tilefuse/queue.h"

#include "api/running.h"

namespace tilefuse {
namespace {

using runtime::Stream;

// Short runs in a loop then never put either thread to sleep.
constexpr std::chrono::microseconds kPatience{50};
constexpr std::string_view kSkipped = "its queue skipped a run, after an earlier failure";

Stream::Event to_inner(const std::shared_ptr<void>& timeline, uint64_t ticket) {
  return {std::static_pointer_cast<Stream::Timeline>(timeline), ticket};
}

}  // namespace

bool Event::is_done() const { return to_inner(timeline_, ticket_).is_done(); }
void Event::wait() const { to_inner(timeline_, ticket_).wait(); }

struct Queue::Impl {
  Event enqueue(Stream::Task task, Stream::Task if_skipped = {}) {
    auto [timeline, ticket] = stream.enqueue(std::move(task), std::move(if_skipped));
    return {std::move(timeline), ticket};
  }

  Stream stream{kPatience};
};

Queue::Queue() : impl_(std::make_unique<Impl>()) {}
Queue::Queue(Queue&&) noexcept = default;
Queue& Queue::operator=(Queue&&) noexcept = default;
Queue::~Queue() = default;

Event Queue::run(Session& session, std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  return impl_->enqueue([runner = session.impl_, in = std::vector(inputs.begin(), inputs.end()),
                         out = std::vector(outputs.begin(), outputs.end())] { runner->run(in, out); },
                        [runner = session.impl_] { runner->abort(kSkipped); });
}

Event Queue::replay(const Capture& capture) {
  return impl_->enqueue([captured = capture.impl_] { captured->runner->replay(); },
                        [captured = capture.impl_] { captured->runner->abort(kSkipped); });
}

Event Queue::call(std::function<void()> function) { return impl_->enqueue(std::move(function)); }

void Queue::wait_for(const Event& event) {
  impl_->enqueue([awaited = event] { awaited.wait(); });
}

void Queue::finish() { impl_->stream.finish(); }

}  // namespace tilefuse
