// The little that tilefuse needs of CUDA's runtime. Every call throws kDevice or kOutOfMemory if it fails.
// The tests link an emulator in the place of this folder's sources.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backend/cuda/kernels/entry.h"

namespace tilefuse::cuda {

using Memory = std::shared_ptr<std::byte>;

struct Gpu {
  // Makes a GPU current on the calling thread while the scope lasts. All the calls below need that.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);

   private:
    // The thread's previous context, which the deleter restores.
    std::unique_ptr<void, void (*)(void*)> previous_{nullptr, nullptr};
  };

  // Ranks take the visible GPUs in turn.
  static Gpu for_rank(int rank);

  // On a boundary of 256 bytes.
  Memory allocate(int64_t bytes) const;
  // Memory of the host, which kernels and copy engines can reach at the same address.
  Memory allocate_pinned(int64_t bytes) const;
  int64_t free_bytes() const;
  // The ordinal of the GPU in whose own memory an address lies, if any.
  static std::optional<int> holder_of(const std::byte* address);

  int ordinal;
  std::string name;
  std::string uuid;
  int capability;  // 90 for 9.0.
  int multiprocessors;
  int shared_bytes;  // The most for one block.
};

struct Grid {
  int64_t blocks;
  int threads = kMostThreads;
  int shared_bytes = 0;
};

class Event {
 public:
  explicit Event(bool is_timed = false);

  // Both must be timed, and done.
  double seconds_since(const Event& earlier) const;

 private:
  friend class Stream;
  std::shared_ptr<void> handle_;
};

// A CUDA graph: work captured from a stream, which one call launches again.
using Graph = std::shared_ptr<void>;

class Stream {
 public:
  // The blocks of an urgent stream go ahead of any others that are waiting.
  explicit Stream(const Gpu& gpu, bool is_urgent = false);

  void launch(const Entry& entry, const Grid& grid, const void* arguments) const;
  void copy(std::byte* to, const std::byte* from, int64_t bytes) const;
  void record(const Event& event) const;
  void wait_for(const Event& event) const;

  // Records what `enqueue` gives to this stream and to those that wait for it, and runs none of it.
  Graph capture(const std::function<void()>& enqueue) const;
  void replay(const Graph& graph) const;

  bool is_idle() const;
  void finish() const;
  void* handle() const { return handle_.get(); }

 private:
  const Gpu& gpu_;
  std::shared_ptr<void> handle_;
};

}  // namespace tilefuse::cuda
