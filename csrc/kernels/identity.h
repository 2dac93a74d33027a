// The elements that leave a reduction as it is. Only for dispatch.cpp.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/elements.h"

namespace hpcdl {
namespace {

template <class T, class Partial>
T identity_of(const Reduction& reduction) {
  if constexpr (std::is_same_v<Partial, uint8_t>) {  // bool
    return !means_any(reduction.op);
  } else if constexpr (!std::is_arithmetic_v<Partial>) {  // complex
    return {static_cast<decltype(T::real)>(reduction.op == ReduceOp::Product), 0};
  } else {
    const bool orders = reduction.op == ReduceOp::Min || reduction.op == ReduceOp::Max;
    if (!orders || reduction.prescale == 0) {
      return cast<T>(static_cast<Partial>(reduction.op == ReduceOp::Product));
    }
    const bool is_largest = (reduction.op == ReduceOp::Min) == (reduction.prescale > 0);
    if constexpr (std::is_integral_v<T>) {
      return is_largest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
    } else {
      constexpr Partial kInfinity = std::numeric_limits<Partial>::infinity();
      return cast<T>(is_largest ? kInfinity : -kInfinity);
    }
  }
}

}  // namespace
}  // namespace hpcdl
