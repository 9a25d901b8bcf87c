#pragma once

#include <span>

#include "ort/options.h"

namespace tilefuse::ort {

// The execution provider of one of the host's sessions.
class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) const;
  void compile(const OrtGraph** partitions, const OrtNode** nodes,
               std::span<OrtNodeComputeInfo*> results) const;
  void log(const std::string& message) const;

  Options options_;
  Ort::Logger logger_;
};

}  // namespace tilefuse::ort
