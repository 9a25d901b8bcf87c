// Generates from a decoder, and lets a second sequence join the first on its way.
#include <iostream>

#include "tilefuse/compile.h"
#include "tilefuse/error.h"
#include "tilefuse/generator.h"

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: generate MODEL\n";
    return 2;
  }
  tilefuse::Generator generator(tilefuse::compile(argv[1], {.paged_kv = true}));
  generator.add({.prompt = {5, 9, 100, 7}, .max_new_tokens = 4});
  for (int step = 0; !generator.is_idle(); ++step) {
    if (step == 2) generator.add({.prompt = {42}, .max_new_tokens = 3, .temperature = 0.8, .seed = 1});
    for (const tilefuse::Progress& progress : generator.step()) {
      for (const int64_t token : progress.tokens) std::cout << progress.sequence << ": " << token << '\n';
    }
  }
} catch (const tilefuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
