#pragma once

#include "ort/host.h"
#include "tilefuse/compile.h"
#include "tilefuse/session.h"

namespace tilefuse::ort {

struct Options {
  // From the provider's options, which the host keeps among those of its session.
  static Options of(const OrtSessionOptions* host);

  CompileOptions compile;
  std::string compile_text;  // The same, as it was given.
  SessionOptions session;
  std::filesystem::path cache_folder;
  bool takes_all = false;  // Even what the host would run faster.
};

}  // namespace tilefuse::ort
