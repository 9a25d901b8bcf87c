#include "backend/cpu/simd/amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tilefuse::cpu::amx {

bool is_available() {
#ifdef __x86_64__
  static const bool is_granted = [] {
    constexpr unsigned kTilesOfBytes = 3U << 24;
    constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
    constexpr long kTileData = 18;
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kTilesOfBytes) == kTilesOfBytes &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return is_granted;
#else
  return false;
#endif
}

}  // namespace tilefuse::cpu::amx
