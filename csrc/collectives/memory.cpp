#include "collectives/memory.h"

#include <limits>

namespace hpcdl {
namespace {

template <class T>
void unify_nans_of(T* values, size_t count) {
  const auto is_nan = [](T value) { return value != value; };
  int found = 0;
  for (size_t at = 0; at < count; ++at) found |= is_nan(values[at]);  // vectorized, unlike a search
  if (found) std::replace_if(values, values + count, is_nan, std::numeric_limits<T>::quiet_NaN());
}

}  // namespace

void HostMemory::unify_nans(DType dtype, char* values, size_t count) {
  if (dtype == DType::Float32) unify_nans_of(reinterpret_cast<float*>(values), count);
  if (dtype == DType::Float64) unify_nans_of(reinterpret_cast<double*>(values), count);
}

void HostMemory::copy(Region source, Region target) {
  for_each_pair(source, 1, target, 1, [](const char* from, char* to, size_t bytes) {
    if (from != to) std::memcpy(to, from, bytes);
  });
}

void HostMemory::convert(const Reduction& reduction, Form from, Region source, Form to,
                         Region target) {
  for_each_pair(source, element_bytes(reduction.dtype, from), target,
                element_bytes(reduction.dtype, to),
                [&](const char* input, char* output, size_t elements) {
                  reduce({reduction, from, to, &input, 1, output, elements});
                });
}

void HostMemory::combine(const Reduction& reduction, const char* lower, const char* higher,
                         char* target, size_t bytes) {
  const char* const sources[] = {lower, higher};
  reduce({reduction, Form::Partial, Form::Partial, sources, 2, target,
          bytes / element_bytes(reduction.dtype, Form::Partial)});
}

std::vector<Products> HostMemory::dot_products(Waiter&, DType dtype,
                                               const std::vector<VectorPair>& pairs) {
  std::vector<Products> products;
  for (const VectorPair& pair : pairs) products.push_back(hpcdl::dot_products(dtype, pair));
  return products;
}

void HostMemory::blend(DType dtype, const std::vector<VectorPair>& pairs) {
  for (const VectorPair& pair : pairs) hpcdl::blend(dtype, pair);
}

}  // namespace hpcdl
