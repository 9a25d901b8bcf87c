// Part of tilefuse::compiler.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tilefuse/compile.h"
#include "tilefuse/session.h"

namespace tilefuse {

/// Runs a model on any inputs that ONNX allows. One plan has fixed ranks, and takes axes of one name to be
/// equal, so this compiles another whenever a run differs in those, and keeps the last eight. Most models
/// need only one. Threads that share it take turns.
class JitSession {
 public:
  /// Compiles the model now, unless that needs the shapes of a run. It keeps the file mapped, so deleting or
  /// replacing it has no effect, but after it is overwritten in place no more plans can be compiled. The
  /// callbacks in `compiling` must stay valid.
  explicit JitSession(const std::filesystem::path& model, const CompileOptions& compiling = {},
                      const SessionOptions& running = {});
  /// Keeps a copy of the bytes.
  explicit JitSession(std::span<const std::byte> model, const CompileOptions& compiling = {},
                      const SessionOptions& running = {});

  /// The same model and series of random draws, with other options for compiling.
  JitSession with_options(const CompileOptions& compiling) const;
  const CompileOptions& options() const;

  /// Until a plan has been compiled, the outputs are only as the model declares them.
  ModelInfo model() const;
  /// As for a plan. One of unknown rank has no axes here.
  const std::vector<TensorInfo>& inputs() const;
  /// The one that ran or was compiled last.
  std::optional<Plan> plan() const;
  /// How many plans it has compiled.
  int64_t compilations() const;

  /// As for a Session, but a run that has to change its plan may ask for an output's memory again.
  std::vector<Tensor> run(std::span<const Tensor> inputs);
  void run_allocating(std::span<const Tensor> inputs, const OutputAllocator& allocate);

 private:
  class Impl;
  explicit JitSession(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace tilefuse
