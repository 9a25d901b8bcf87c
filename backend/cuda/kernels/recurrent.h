// Layers that carry a state from token to token. The parts of a state that never meet run side by side, and
// each takes the tokens in order, since one may read the slot that another has written.
#pragma once

#include "backend/cuda/kernels/advance.h"

namespace tilefuse::cuda {

template <int kRank>
struct FloatTensor {
  float* data;
  int64_t strides[kRank];

  template <class... Index>
  HOST_DEVICE float& operator()(Index... index) const {
    static_assert(sizeof...(index) == kRank);
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data[offset];
  }
};

// ir::StateSlots.
struct StateSlots {
  static constexpr int64_t kContinue = -1;
  static constexpr int64_t kZeros = -2;
  static constexpr int64_t kNowhere = -1;

  struct Pair {
    int64_t read;
    int64_t write;
  };

  IndexTable reads;
  IndexTable writes;
  int64_t count;
  FaultReporter faults;

  HOST_DEVICE Pair of(int64_t token) const {
    const auto read = static_cast<int64_t>(reads(token));
    const auto write = static_cast<int64_t>(writes(token));
    const bool has_state = token > 0 || read != kContinue;
    if (has_state && read >= kZeros && read < count && write >= kNowhere && write < count)
      return {read, write};
    faults.report({Fault::Kind::kStateSlots, {token, read, write, count}});
    return {kZeros, kNowhere};
  }
};

// ir::StatefulConv, a thread for each channel.
struct ConvolveTokens {
  int64_t count;
  int64_t tokens;
  int64_t history;  // The taps, less the token's own.
  FloatTensor<3> pool;
  FloatTensor<2> x;
  FloatTensor<2> weights;
  FloatTensor<2> output;
  FloatTensor<2> state;  // Scratch memory, like a slot.
  StateSlots slots;

  HOST_DEVICE void operator()(int64_t channel) const {
    for (int64_t token = 0; token < tokens; ++token) {
      const auto [read, write] = slots.of(token);
      float sum = 0;
      for (int64_t tap = 0; tap <= history; ++tap) {
        const float input = tap == history                  ? x(token, channel)
                            : read == StateSlots::kContinue ? state(tap, channel)
                            : read == StateSlots::kZeros    ? 0
                                                            : pool(read, tap, channel);
        sum = std::fma(input, weights(tap, channel), sum);
        if (tap == 0) continue;
        state(tap - 1, channel) = input;
        if (write != StateSlots::kNowhere) pool(write, tap - 1, channel) = input;
      }
      output(token, channel) = sum;
    }
  }
};

// ir::LinearAttention and its stateful form. A warp keeps one column of one state in its registers.
struct AttendLinearly {
  static constexpr int kLaneRows = 8;
  static constexpr int kMostDepth = kLaneRows * kWarp;

  int64_t warps;  // Sequences, by heads, by the width.
  int64_t tokens;
  int64_t heads;
  int64_t members;
  int depth;
  int64_t width;
  FloatTensor<4> first_states;  // With slots, both are the pool, and there is one sequence.
  FloatTensor<4> last_states;
  FloatTensor<5> queries;
  FloatTensor<4> keys;
  FloatTensor<4> values;
  FloatTensor<4> decays;
  FloatTensor<3> rates;  // Or no data.
  FloatTensor<5> outputs;
  bool has_slots;
  StateSlots slots;

  HOST_DEVICE void operator()(const Thread& thread) const {
    const int64_t warp = thread.block * (thread.count / kWarp) + thread.warp();
    if (warp < warps) Column(*this, warp, thread.lane()).run();
  }

 private:
  class Column {
   public:
    HOST_DEVICE Column(const AttendLinearly& problem, int64_t number, int lane)
        : p_(problem),
          sequence_(number / p_.width / p_.heads),
          head_(number / p_.width % p_.heads),
          column_(number % p_.width),
          lane_(lane) {}

    HOST_DEVICE void run() {
      if (!p_.has_slots) load(sequence_);
      for (int64_t token = 0; token < p_.tokens; ++token) {
        const auto [read, write] =
            p_.has_slots ? p_.slots.of(token) : StateSlots::Pair{StateSlots::kContinue, StateSlots::kNowhere};
        if (read != StateSlots::kContinue) load(read);
        advance(token);
        if (write != StateSlots::kNowhere) store(write);
      }
      if (!p_.has_slots) store(sequence_);
    }

   private:
    // Calls `visit(element, k)` for this lane's rows of the state.
    template <class Visit>
    HOST_DEVICE void for_each_row(const Visit& visit) {
      UNROLL for (int i = 0; i < kLaneRows; ++i) {
        if (const int k = i * kWarp + lane_; k < p_.depth) visit(state_[i], k);
      }
    }

    template <class Factor>
    HOST_DEVICE float dot(const Factor& factor) {
      float sum = 0;
      for_each_row([&](float element, int k) { sum = std::fma(element, factor(k), sum); });
      return reduce_lanes(sum, kWarp, [](float a, float b) { return a + b; });
    }

    HOST_DEVICE void load(int64_t slot) {
      for_each_row([&](float& element, int k) {
        element = slot == StateSlots::kZeros ? 0 : p_.first_states(slot, head_, k, column_);
      });
    }

    HOST_DEVICE void store(int64_t slot) {
      for_each_row([&](float element, int k) { p_.last_states(slot, head_, k, column_) = element; });
    }

    HOST_DEVICE void advance(int64_t token) {
      const auto key = [&](int k) { return p_.keys(sequence_, token, head_, k); };
      for_each_row([&](float& element, int k) { element *= p_.decays(sequence_, token, head_, k); });
      float written = p_.values(sequence_, token, head_, column_);
      if (p_.rates.data) written = p_.rates(sequence_, token, head_) * (written - dot(key));
      for_each_row([&](float& element, int k) { element = std::fma(key(k), written, element); });
      for (int64_t member = 0; member < p_.members; ++member) {
        const float output = dot([&](int k) { return p_.queries(sequence_, token, head_, member, k); });
        if (lane_ == 0) p_.outputs(sequence_, token, head_, member, column_) = output;
      }
    }

    const AttendLinearly& p_;
    int64_t sequence_;
    int64_t head_;
    int64_t column_;
    int lane_;
    float state_[kLaneRows] = {};
  };
};

}  // namespace tilefuse::cuda
