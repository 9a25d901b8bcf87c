#pragma once

#include "ort/host.h"
#include "tilefuse/compile.h"
#include "tilefuse/session.h"

namespace tilefuse::ort {

struct Options {
  // From the provider's options, which the host keeps among those of its session.
  static Options of(const OrtSessionOptions* host);

  CompileOptions compile;
  SessionOptions session;
};

}  // namespace tilefuse::ort
