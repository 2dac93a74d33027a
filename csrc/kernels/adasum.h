// The arithmetic of Adasum, on float or double arrays. Sums are kept in double.
#pragma once

#include <cstddef>

#include "common/dtype.h"

namespace hpcdl {

struct Products {
  double aa = 0, ab = 0, bb = 0;

  void operator+=(const Products& part) { aa += part.aa, ab += part.ab, bb += part.bb; }
};

// Two vectors, and the weights with which blend() adds them.
struct VectorPair {
  char* a;
  const char* b;
  size_t elements;
  double a_weight = 1, b_weight = 1;
};

Products dot_products(DType dtype, const VectorPair& pair);

// a = a_weight * a + b_weight * b
void blend(DType dtype, const VectorPair& pair);

// The weight of one of two vectors in their Adasum.
inline double adasum_weight(double dot, double squared_norm) {
  constexpr double kSmallestNorm = 0x1p-511;  // the root of the smallest normal double
  return squared_norm < kSmallestNorm ? 1 : 1 - dot / (2 * squared_norm);
}

}  // namespace hpcdl
