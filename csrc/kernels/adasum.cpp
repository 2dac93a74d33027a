#include "kernels/adasum.h"

namespace hpcdl {

template <class T>
Products dot_products(const VectorPair& pair) {
  const auto* const a = reinterpret_cast<const T*>(pair.a);
  const auto* const b = reinterpret_cast<const T*>(pair.b);
  double aa = 0, ab = 0, bb = 0;
#pragma omp simd reduction(+ : aa, ab, bb)
  for (size_t i = 0; i < pair.elements; ++i) {
    const double x = a[i], y = b[i];
    aa += x * x;
    ab += x * y;
    bb += y * y;
  }
  return {aa, ab, bb};
}

template <class T>
void blend(const VectorPair& pair) {
  auto* const a = reinterpret_cast<T*>(pair.a);
  const auto* const b = reinterpret_cast<const T*>(pair.b);
  const double a_weight = pair.a_weight, b_weight = pair.b_weight;
#pragma omp simd
  for (size_t i = 0; i < pair.elements; ++i)
    a[i] = static_cast<T>(a_weight * a[i] + b_weight * b[i]);
}

template Products dot_products<float>(const VectorPair&);
template Products dot_products<double>(const VectorPair&);
template void blend<float>(const VectorPair&);
template void blend<double>(const VectorPair&);

}  // namespace hpcdl
