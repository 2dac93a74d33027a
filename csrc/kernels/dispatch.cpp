#include <algorithm>
#include <limits>

#include "kernels/kernels.h"
#include "kernels/wide_integers.h"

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

void reduce(const ReduceJob& job) {
  if (job.reduction.dtype == DType::WideInt64) return reduce_wide<int64_t>(job);
  if (job.reduction.dtype == DType::WideUInt64) return reduce_wide<uint64_t>(job);
  best_kernels().reduce(job);
}

template <class T, class Partial>
static T identity_of(const Reduction& reduction) {
  if constexpr (std::is_same_v<Partial, uint8_t>) {  // bool
    return !means_any(reduction.op);
  } else if constexpr (!std::is_arithmetic_v<Partial>) {  // complex
    return {static_cast<decltype(T::real)>(reduction.op == ReduceOp::Product), 0};
  } else {
    const bool orders = reduction.op == ReduceOp::Min || reduction.op == ReduceOp::Max;
    if (!orders || reduction.prescale == 0) {
      return cast<T>(static_cast<Partial>(reduction.op == ReduceOp::Product));
    }
    const bool is_largest = (reduction.op == ReduceOp::Min) == (reduction.prescale > 0);
    if constexpr (std::is_integral_v<T>) {
      return is_largest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
    } else {
      constexpr Partial kInfinity = std::numeric_limits<Partial>::infinity();
      return cast<T>(is_largest ? kInfinity : -kInfinity);
    }
  }
}

void fill_with_identity(const Reduction& reduction, char* target, size_t elements) {
  with_types(reduction.dtype, [&](auto tensor, auto partial) {
    using T = decltype(tensor);
    std::fill_n(reinterpret_cast<T*>(target), elements,
                identity_of<T, decltype(partial)>(reduction));
  });
}

uint64_t checksum(const char* data, size_t bytes) { return best_kernels().checksum(data, bytes); }

void blend(DType dtype, const VectorPair& pair) { best_kernels().blend(dtype, pair); }

Products dot_products(DType dtype, const VectorPair& pair) {
  return best_kernels().dot_products(dtype, pair);
}

}  // namespace hpcdl
