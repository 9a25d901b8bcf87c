#include "generation/running/isolation.h"

namespace tilefuse::generation {
namespace {

class Isolator {
 public:
  explicit Isolator(Runner& runner) : runner_(runner) {}

  void narrow_down(std::span<BatchEntry> failed, const Error& error) {
    BatchEntry& first = failed.front();
    if (failed.size() > 1) {
      run(failed.first(failed.size() / 2));
      run(failed.subspan(failed.size() / 2));
    } else if (first.draft_count > 0) {
      first.drop_drafts();
      run(failed);
    } else {
      results.emplace_back(std::unexpect, error.what());
    }
  }

  std::vector<EntryResult> results;

 private:
  void run(std::span<BatchEntry> part) {
    const std::expected<ir::TensorView, Error> logits = runner_.run(part);
    if (!logits) return narrow_down(part, logits.error());
    LogitRows rows(*logits);
    for (const BatchEntry& entry : part) {
      const std::span<const float> own = rows.take(entry);
      results.emplace_back(std::in_place, own.begin(), own.end());
    }
  }

  Runner& runner_;
};

}  // namespace

std::vector<EntryResult> isolate_failures(Runner& runner, std::span<BatchEntry> batch, const Error& error) {
  Isolator isolator(runner);
  isolator.narrow_down(batch, error);
  return std::move(isolator.results);
}

}  // namespace tilefuse::generation
