#include "generation/streams.h"

namespace tilefuse::generation {

int64_t Streams::add(int64_t stream, Request request) {
  const int64_t count = request.n;
  const int64_t first = engine_->add(std::move(request));
  for (int64_t sequence = first; sequence < first + count; ++sequence) {
    streams_[stream].sequences.insert(sequence);
    stream_of_[sequence] = stream;
  }
  return first;
}

void Streams::cancel(int64_t stream, int64_t sequence) {
  Stream& own = streams_[stream];
  if (own.sequences.erase(sequence) > 0) {
    engine_->cancel(sequence);
    stream_of_.erase(sequence);
  }
  std::erase_if(own.unread, [&](const Progress& progress) { return progress.sequence == sequence; });
  forget_if_idle(stream);
}

void Streams::cancel_all(int64_t stream) {
  for (const int64_t sequence : streams_[stream].sequences) {
    engine_->cancel(sequence);
    stream_of_.erase(sequence);
  }
  streams_.erase(stream);
}

void Streams::advance(int64_t stream) {
  if (const auto own = streams_.find(stream); own != streams_.end() && !own->second.unread.empty()) return;
  for (Progress& progress : engine_->step()) {
    Stream& reader = streams_[stream_of_.at(progress.sequence)];
    if (progress.finish) {
      reader.sequences.erase(progress.sequence);
      stream_of_.erase(progress.sequence);
    }
    reader.unread.push_back(std::move(progress));
  }
}

std::vector<Progress> Streams::read(int64_t stream) {
  std::vector<Progress> unread = std::exchange(streams_[stream].unread, {});
  forget_if_idle(stream);
  return unread;
}

void Streams::forget_if_idle(int64_t stream) {
  if (const Stream& own = streams_[stream]; own.sequences.empty() && own.unread.empty())
    streams_.erase(stream);
}

}  // namespace tilefuse::generation
