// A block's threads are fibers, which run until they must wait for each other. A warp runs as far ahead of
// the others as it may, and a copy lands as late as it may, so that a missing barrier or wait shows. Shared
// memory starts as NaN, and ends at a page that cannot be touched.
#include "tests/cuda/emulator/threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <numeric>
#include <optional>
#include <vector>

#include "backend/cuda/kernels/halves.h"
#include "support/error.h"
#include "support/memory.h"
#include "tests/cuda/emulator/memory.h"

namespace tilefuse::cuda::emulator {
namespace {

using Function = void (*)(const void* arguments, const Thread& thread);

// Where a fiber or the scheduler has stopped. swapcontext would make a system call at every switch.
class Context {
 public:
  // The next switch to it calls the function, which must never return.
  void start(std::span<std::byte> stack, void (*function)()) {
    getcontext(&first_.emplace());
    first_->uc_stack = {stack.data(), 0, stack.size()};
    makecontext(&*first_, function, 0);
  }

  [[gnu::noinline]] void switch_to(Context& other) {
    first_.reset();
    if (__builtin_setjmp(registers_) == 0) other.resume();
  }

 private:
  [[gnu::noinline]] void resume() {
    if (first_) setcontext(&*first_);
    __builtin_longjmp(registers_, 1);
  }

  std::optional<ucontext_t> first_;
  void* registers_[5];
};

struct Fiber {
  enum class State { kReady, kInWarp, kInBlock, kDone };
  using Copies = std::vector<std::pair<std::byte*, const std::byte*>>;
  static constexpr int64_t kStackBytes = 64 << 10;

  std::shared_ptr<std::byte> stack = reserve_pages(kStackBytes);
  Context context;
  State state = State::kReady;
  Thread thread;
  std::deque<Copies> groups;  // The last is still open.
  const void* offered;        // To its warp.

  // One that is done goes on with the next block. Any other is new, or was left by a failure.
  void restart(void (*function)()) {
    groups.assign(1, {});
    if (state != State::kDone) context.start({stack.get(), kStackBytes}, function);
  }
};

class Block {
 public:
  void run(Function function, const void* arguments, const Thread& first) {
    function_ = function;
    arguments_ = arguments;
    const std::span fibers = std::span(fibers_).first(first.count);
    for (int index = 0; Fiber& fiber : fibers) {
      fiber.thread = {index++, first.count, first.block, first.shared};
      fiber.restart(enter);
    }
    do {
      for (size_t start = 0; start < fibers.size(); start += kWarp) run_warp(fibers.subspan(start, kWarp));
      require_same_state(fibers);
    } while (fibers.front().state != Fiber::State::kDone);
  }

  Fiber& current() const { return *current_; }
  void wait(Fiber::State state) {
    current_->state = state;
    current_->context.switch_to(scheduler_);
  }

  // Has the last lane to come call `operation` on the arguments of all.
  template <class Arguments, class Operation>
  void together(Arguments& own, const Operation& operation) {
    current_->offered = &own;
    if (current_->thread.lane() == kWarp - 1) {
      const std::span warp(current_ - (kWarp - 1), kWarp);
      current_->state = Fiber::State::kInWarp;
      if (std::ranges::count(warp, Fiber::State::kInWarp, &Fiber::state) == kWarp)
        operation([&](int lane) -> Arguments& {
          return *static_cast<Arguments*>(const_cast<void*>(warp[lane].offered));
        });
    }
    wait(Fiber::State::kInWarp);
  }

 private:
  static void enter();

  static void require_same_state(std::span<const Fiber> fibers) {
    if (std::ranges::count(fibers, fibers.front().state, &Fiber::state) != std::ssize(fibers))
      fail(ErrorKind::kInternal, "threads that must wait for each other have parted ways");
  }

  void run_warp(std::span<Fiber> warp) {
    do {
      for (Fiber& fiber : warp) {
        current_ = &fiber;
        scheduler_.switch_to(fiber.context);
      }
      require_same_state(warp);
    } while (warp.front().state == Fiber::State::kInWarp);
  }

  Function function_ = nullptr;
  const void* arguments_ = nullptr;
  std::vector<Fiber> fibers_{kMostThreads};
  Fiber* current_ = nullptr;
  Context scheduler_;
};

Block& block() {
  thread_local Block own;
  return own;
}

void Block::enter() {
  Block& self = block();
  while (true) {
    self.function_(self.arguments_, self.current_->thread);
    self.wait(Fiber::State::kDone);
  }
}

template <class Half>
float element(const uint32_t pair, int k) {
  return k % 2 == 0 ? Half::low(pair) : Half::high(pair);
}

}  // namespace

void run_grid(const Entry& entry, const Grid& grid, const void* arguments) {
  const auto function = reinterpret_cast<Function>(const_cast<void*>(entry.function));
  const Memory shared = entry.has_items ? nullptr : allocate_poisoned(grid.shared_bytes, sizeof(Words));
  for (int64_t number = 0; number < grid.blocks; ++number) {
    if (entry.has_items) {
      for (int index = 0; index < grid.threads; ++index)
        function(arguments, {index, grid.threads, number, nullptr});
    } else {
      std::memset(shared.get(), 0xFF, grid.shared_bytes);
      block().run(function, arguments, {0, grid.threads, number, shared.get()});
    }
  }
}

void sync_block() { block().wait(Fiber::State::kInBlock); }

uint32_t shuffle_xor(uint32_t value, int mask) {
  block().together(value, [&](const auto& of) {
    for (int lane = 0; lane < kWarp; ++lane) {
      if (lane < (lane ^ mask)) std::swap(of(lane), of(lane ^ mask));
    }
  });
  return value;
}

void copy_async(std::byte* shared, const std::byte* global) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % sizeof(Words) != 0)
    std::abort();
  std::memset(shared, 0xFF, sizeof(Words));
  block().current().groups.back().emplace_back(shared, global);
}

void commit_copies() { block().current().groups.emplace_back(); }

void await_copies(int pending) {
  for (auto& groups = block().current().groups; std::ssize(groups) > pending + 1; groups.pop_front()) {
    for (const auto& [to, from] : groups.front()) std::memcpy(to, from, sizeof(Words));
  }
}

Words load_matrices(const std::byte* row) {
  std::pair<const std::byte*, Words> own{row, {}};
  block().together(own, [](const auto& of) {
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix)
        of(lane).second[matrix] =
            (*reinterpret_cast<const Words*>(of(8 * matrix + lane / 4).first))[lane % 4];
    }
  });
  return own.second;
}

void multiply_add(bool is_bfloat, Floats& sums, const Words& a, uint32_t b0, uint32_t b1) {
  struct Arguments {
    Floats& sums;
    const Words& a;
    std::array<uint32_t, 2> b;
  } own{sums, a, {b0, b1}};
  block().together(own, [&](const auto& of) {
    const auto value = is_bfloat ? element<Bfloat16> : element<Float16>;
    std::array<std::array<double, 16>, 16> left;
    std::array<std::array<double, 16>, 8> right;
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; ++row)
        left[row][k] = value(of(row % 8 * 4 + k % 8 / 2).a[row / 8 + k / 8 * 2], k);
      for (int column = 0; column < 8; ++column)
        right[column][k] = value(of(column * 4 + k % 8 / 2).b[k / 8], k);
    }
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) {
        float& sum = of(row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2];
        sum = static_cast<float>(
            std::inner_product(left[row].begin(), left[row].end(), right[column].begin(), double{sum}));
      }
    }
  });
}

}  // namespace tilefuse::cuda::emulator
