// kernels/: the CPU's arithmetic: reductions, casts, checksums and Adasum's dot products.
//
// The loops are compiled once per instruction set, and all builds give the same bits.
#pragma once

#include "kernels/adasum.h"
#include "kernels/reduce.h"

namespace hpcdl {

// A number by which ranks can tell whether they hold the same bits. From 1 to 2^32, or 0 if all
// bytes are zero. A change to one 32-bit word always changes it.
uint64_t checksum(const char* data, size_t bytes);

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
