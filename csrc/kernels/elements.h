// The arithmetic on single elements, which the CPU's loops and the GPU's kernels share. It has
// internal linkage, since it is compiled once per instruction set.
#pragma once

#include <type_traits>

#include "common/dtype.h"
#include "kernels/casts.h"

namespace hpcdl {
namespace {

using LongDouble = long double;

template <class T>
struct Complex {
  T real, imaginary;
};

template <class T>
HPCDL_ANYWHERE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

template <class T>
HPCDL_ANYWHERE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

// Integers wrap around, as in NumPy, which signed C++ arithmetic does not promise.
template <class T>
using Wrapping = std::conditional_t<std::is_same_v<T, int64_t>, uint64_t, T>;

struct Sum {
  template <class T>
  HPCDL_ANYWHERE static T apply(T a, T b) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  }
};

struct Product {
  template <class T>
  HPCDL_ANYWHERE static T apply(T a, T b) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  }
};

// A NaN on any rank wins.
struct Min {
  template <class T>
  HPCDL_ANYWHERE static T apply(T a, T b) {
    return ((a < b) | (a != a)) ? a : b;
  }
};

struct Max {
  template <class T>
  HPCDL_ANYWHERE static T apply(T a, T b) {
    return ((a > b) | (a != a)) ? a : b;
  }
};

struct Scale {
  double factor = 1;
  int divisor = 1;

  HPCDL_ANYWHERE bool is_identity() const { return factor == 1 && divisor == 1; }

  template <class T>
  HPCDL_ANYWHERE T as() const {
    return static_cast<T>(static_cast<std::common_type_t<T, double>>(factor) / divisor);
  }
};

// Truncates toward zero. Dividing last keeps the average of equal integers exact.
template <class T>
HPCDL_ANYWHERE T scale_integer(T value, Scale scale) {
  if (scale.factor == 1) return static_cast<T>(value / static_cast<T>(scale.divisor));
  const double scaled = static_cast<double>(value) * scale.factor / scale.divisor;
  constexpr double kLimit = std::is_signed_v<T> ? 0x1p63 : 0x1p64;
  if (scaled >= kLimit) return static_cast<T>(std::is_signed_v<T> ? INT64_MAX : UINT64_MAX);
  if (scaled <= -0x1p63) return static_cast<T>(INT64_MIN);
  return scaled < 0 ? static_cast<T>(static_cast<int64_t>(scaled)) : static_cast<T>(scaled);
}

// Calls `visit` with a value of the dtype's C++ type and one of its partial type.
template <class Visit>
void with_types(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool:
      return visit(uint8_t{}, uint8_t{});
    case DType::Int8:
      return visit(int8_t{}, int64_t{});
    case DType::Int16:
      return visit(int16_t{}, int64_t{});
    case DType::Int32:
      return visit(int32_t{}, int64_t{});
    case DType::Int64:
      return visit(int64_t{}, int64_t{});
    case DType::UInt8:
      return visit(uint8_t{}, uint64_t{});
    case DType::UInt16:
      return visit(uint16_t{}, uint64_t{});
    case DType::UInt32:
      return visit(uint32_t{}, uint64_t{});
    case DType::UInt64:
      return visit(uint64_t{}, uint64_t{});
    case DType::Float16:
      return visit(Half{}, float{});
    case DType::BFloat16:
      return visit(BFloat{}, float{});
    case DType::Float32:
      return visit(float{}, float{});
    case DType::Float64:
      return visit(double{}, double{});
    case DType::LongDouble:
      return visit(LongDouble{}, LongDouble{});
    case DType::Complex64:
      return visit(Complex<float>{}, Complex<float>{});
    case DType::Complex128:
      return visit(Complex<double>{}, Complex<double>{});
    case DType::Float8E4M3:
    case DType::Float8E5M2:
      __builtin_trap();  // refused at submission
    case DType::WideInt64:
    case DType::WideUInt64:
    case DType::Int128:
      __builtin_trap();  // wide_integers.h has them
  }
}

// Calls `visit` with one of Sum, Product, Min and Max.
template <class Partial, class Visit>
void with_op(ReduceOp op, Visit visit) {
  if constexpr (std::is_same_v<Partial, uint8_t>) {  // bool
    return means_any(op) ? visit(Max{}) : visit(Min{});
  } else {
    if constexpr (std::is_arithmetic_v<Partial>) {
      if (op == ReduceOp::Min) return visit(Min{});
      if (op == ReduceOp::Max) return visit(Max{});
    }
    return op == ReduceOp::Product ? visit(Product{}) : visit(Sum{});
  }
}

}  // namespace
}  // namespace hpcdl
