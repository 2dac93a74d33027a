#include "kernels/adasum.h"

namespace hpcdl {

template <class T>
Products dot_products(const T* a, const T* b, size_t count) {
  double aa = 0, ab = 0, bb = 0;
#pragma omp simd reduction(+ : aa, ab, bb)
  for (size_t i = 0; i < count; ++i) {
    const double x = a[i], y = b[i];
    aa += x * x;
    ab += x * y;
    bb += y * y;
  }
  return {aa, ab, bb};
}

template <class T>
void adasum_into(T* a, const T* b, size_t count, const Products& whole) {
  constexpr double kSmallestNorm = 0x1p-511;  // the root of the smallest normal double
  const double a_weight = whole.aa < kSmallestNorm ? 1 : 1 - whole.ab / (2 * whole.aa);
  const double b_weight = whole.bb < kSmallestNorm ? 1 : 1 - whole.ab / (2 * whole.bb);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) a[i] = static_cast<T>(a_weight * a[i] + b_weight * b[i]);
}

template Products dot_products(const float*, const float*, size_t);
template Products dot_products(const double*, const double*, size_t);
template void adasum_into(float*, const float*, size_t, const Products&);
template void adasum_into(double*, const double*, size_t, const Products&);

}  // namespace hpcdl
