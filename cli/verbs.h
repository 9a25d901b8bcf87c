// The verbs of the command, one file each. Each gives the exit status, or throws.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tilefuse/compile.h"
#include "tilefuse/generator.h"

namespace tilefuse::cli {

// Every flag. main.cc says which verb takes which.
struct Arguments {
  std::filesystem::path file;  // The model or the plan.
  std::filesystem::path plan;  // For compare, which takes both.
  std::vector<std::filesystem::path> folders;
  std::filesystem::path output;
  std::filesystem::path trace;
  std::vector<std::string> inputs;
  std::vector<Sample> samples;  // For compare.

  CompileOptions compile;
  bool has_compile_flags = false;
  Dims dims;
  int threads = 0;
  std::optional<uint64_t> seed;  // For random operators. Sampling has the request's.
  std::optional<int> ranks;
  CommunicatorOptions communicator;

  bool explain = false;
  bool print_ir = false;
  std::vector<std::string> print_after;
  bool time_passes = false;
  std::string format = "npy";
  int repeat = 1;
  bool reference = false;
  bool json = false;
  bool dot = false;
  bool verify = false;
  int rank = 0;
  bool replay = false;
  bool profile = false;
  double seconds = 1;
  double rtol = 1e-3;
  double atol = 1e-7;
  std::optional<double> tolerance;

  std::vector<std::vector<int64_t>> prompts;
  Request request;  // For each of them.
  GeneratorOptions generator;
};

int bench(const Arguments& arguments);
int check(const Arguments& arguments);
int compare(const Arguments& arguments);
int compile(const Arguments& arguments);
int generate(const Arguments& arguments);
int inspect(const Arguments& arguments);
int run(const Arguments& arguments);

}  // namespace tilefuse::cli
