#include "support/forks.h"

#include <pthread.h>

namespace tilefuse {
namespace {

bool is_lost = false;  // Written only while a child has its one thread.

}  // namespace

bool is_tbb_lost() { return is_lost; }

bool engage_tbb() {
  static const bool is_watching = pthread_atfork(nullptr, nullptr, [] { is_lost = true; }) == 0;
  return is_watching && !is_lost;
}

}  // namespace tilefuse
