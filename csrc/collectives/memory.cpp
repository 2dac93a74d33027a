#include "collectives/memory.h"

namespace hpcdl {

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
