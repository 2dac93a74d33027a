// kernels/: the CPU's arithmetic: reductions, casts, checksums and Adasum's dot products.
//
// The loops are compiled once per instruction set, and all builds give the same bits.
#pragma once

#include "kernels/adasum.h"
#include "kernels/checksum.h"
#include "kernels/reduce.h"

namespace hpcdl {

struct Kernels {
  const char* name;
  void (*reduce)(const ReduceJob&);
  Products (*dot_products)(DType, const VectorPair&);
  void (*blend)(DType, const VectorPair&);
  uint64_t (*checksum)(const char*, size_t);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;

}  // namespace hpcdl
