#include "kernels/reduce.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hpcdl {

#ifdef __x86_64__

static bool has_avx2() {
  // __builtin_cpu_supports knows F16C only from GCC 11.
  static const bool found = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
  }();
  return found;
}

void reduce(const ReduceJob& job) { has_avx2() ? reduce_avx2(job) : reduce_portable(job); }
const char* simd_name() { return has_avx2() ? "avx2+f16c" : "portable"; }

#else

void reduce(const ReduceJob& job) { reduce_portable(job); }
const char* simd_name() { return "portable"; }

#endif

}  // namespace hpcdl
