#include "kernels/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hpcdl {

static const Kernels& best_kernels() {
#ifdef __x86_64__
  // __builtin_cpu_supports knows F16C only from GCC 11.
  static const bool has_avx2 = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
  }();
  if (has_avx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

const char* simd_name() { return best_kernels().name; }
void reduce(const ReduceJob& job) { best_kernels().reduce(job); }
void blend(DType dtype, const VectorPair& pair) { best_kernels().blend(dtype, pair); }

Products dot_products(DType dtype, const VectorPair& pair) {
  return best_kernels().dot_products(dtype, pair);
}

}  // namespace hpcdl
