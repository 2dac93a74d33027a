// Adasum's loops, compiled once per instruction set like those of reduce_loops.h.
#pragma once

#include "kernels/adasum.h"

namespace hpcdl {
namespace {

template <class T>
Products dot_products_of(const VectorPair& pair) {
  // Independent sums keep the adders busy. Their number fixes the result's bits.
  constexpr size_t kLanes = 8;
  const auto* const a = reinterpret_cast<const T*>(pair.a);
  const auto* const b = reinterpret_cast<const T*>(pair.b);
  double aa[kLanes] = {}, ab[kLanes] = {}, bb[kLanes] = {};
  const auto add = [&](size_t lane, double x, double y) {
    aa[lane] += x * x;
    ab[lane] += x * y;
    bb[lane] += y * y;
  };
  size_t at = 0;
  for (; at + kLanes <= pair.elements; at += kLanes) {
#pragma omp simd
    for (size_t lane = 0; lane < kLanes; ++lane) add(lane, a[at + lane], b[at + lane]);
  }
  double tail_aa = 0, tail_ab = 0, tail_bb = 0;
  for (; at < pair.elements; ++at) {
    const double x = a[at], y = b[at];
    tail_aa += x * x;
    tail_ab += x * y;
    tail_bb += y * y;
  }
  for (size_t lane = 0; lane < kLanes; ++lane) {
    tail_aa += aa[lane];
    tail_ab += ab[lane];
    tail_bb += bb[lane];
  }
  return {tail_aa, tail_ab, tail_bb};
}

template <class T, class Weight = T>
void blend_of(const VectorPair& pair) {
  auto* const a = reinterpret_cast<T*>(pair.a);
  const auto* const b = reinterpret_cast<const T*>(pair.b);
  const auto a_weight = static_cast<Weight>(pair.a_weight);
  const auto b_weight = static_cast<Weight>(pair.b_weight);
  const size_t elements = pair.elements;
#pragma omp simd
  for (size_t i = 0; i < elements; ++i) a[i] = static_cast<T>(a_weight * a[i] + b_weight * b[i]);
}

inline Products dot_products_any_dtype(DType dtype, const VectorPair& pair) {
  return dtype == DType::Float64 ? dot_products_of<double>(pair) : dot_products_of<float>(pair);
}

inline void blend_any_dtype(DType dtype, const VectorPair& pair) {
  if (dtype == DType::Float64) return blend_of<double>(pair);
  // Weights lie near 1, unless one vector dwarfs the other. Then they may not even fit a float.
  const bool moderate = pair.a_weight * pair.a_weight + pair.b_weight * pair.b_weight < 16;
  moderate ? blend_of<float>(pair) : blend_of<float, double>(pair);
}

}  // namespace
}  // namespace hpcdl
