// The arithmetic of Adasum, on float or double arrays. Sums are kept in double.
#pragma once

#include <cstddef>

namespace hpcdl {

struct Products {
  double aa = 0, ab = 0, bb = 0;
};

// Two vectors, and the weights with which blend() adds them.
struct VectorPair {
  char* a;
  const char* b;
  size_t elements;
  double a_weight = 1, b_weight = 1;
};

template <class T>
Products dot_products(const VectorPair& pair);

// a = a_weight * a + b_weight * b
template <class T>
void blend(const VectorPair& pair);

}  // namespace hpcdl
