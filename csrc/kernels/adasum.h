// The arithmetic of Adasum, on float or double arrays. Sums are kept in double.
#pragma once

#include <cstddef>

namespace hpcdl {

struct Products {
  double aa = 0, ab = 0, bb = 0;
};

template <class T>
Products dot_products(const T* a, const T* b, size_t count);

// a = (1 - ab / 2aa) a + (1 - ab / 2bb) b, given the products of the whole vectors.
template <class T>
void adasum_into(T* a, const T* b, size_t count, const Products& whole);

}  // namespace hpcdl
