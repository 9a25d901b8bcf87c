#pragma once

#include <map>
#include <span>

#include "ort/partitions.h"

namespace tilefuse::ort {

// The execution provider of one of the host's sessions.
class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* options, const OrtLogger* logger, bool takes_from_bodies);

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims);
  void compile(const OrtGraph** partitions, const OrtNode** nodes, std::span<OrtNodeComputeInfo*> results);

  Options options_;
  Ort::Logger logger_;
  bool takes_from_bodies_;
  // The host offers each graph for claiming and then has its partitions compiled: first the nested graphs,
  // and last the main one.
  bool is_main_graph_ = false;
  std::map<std::string, Partition> claimed_;  // By the first of the names of their values.
  std::vector<std::string> unmatched_exclusions_;
};

}  // namespace tilefuse::ort
