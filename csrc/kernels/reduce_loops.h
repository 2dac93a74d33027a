// The reduction loops, compiled once per instruction set. Everything here has internal linkage and
// calls no shared inline function: the linker could otherwise pick an AVX2 copy for all callers.
#pragma once

#include <type_traits>

#include "kernels/casts.h"
#include "kernels/reduce.h"

namespace hpcdl {
namespace {

constexpr size_t kBlockBytes = 2048;  // the running result of a block stays in the L1 cache

template <class T>
struct Complex {
  T real, imaginary;
};

template <class T>
Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

template <class T>
Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

// Integers wrap around, as in NumPy, which signed C++ arithmetic does not promise.
template <class T>
using Wrapping = std::conditional_t<std::is_same_v<T, int64_t>, uint64_t, T>;

struct Sum {
  template <class T>
  static T apply(T a, T b) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  }
};

struct Product {
  template <class T>
  static T apply(T a, T b) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  }
};

// A NaN on any rank wins.
struct Min {
  template <class T>
  static T apply(T a, T b) {
    return (a < b) | (a != a) ? a : b;
  }
};

struct Max {
  template <class T>
  static T apply(T a, T b) {
    return (a > b) | (a != a) ? a : b;
  }
};

struct Scale {
  double factor = 1;
  int divisor = 1;

  bool is_identity() const { return factor == 1 && divisor == 1; }

  template <class T>
  T as() const {
    return static_cast<T>(static_cast<std::common_type_t<T, double>>(factor) / divisor);
  }
};

// Truncates toward zero. Dividing last keeps the average of equal integers exact.
template <class T>
T scale_integer(T value, Scale scale) {
  if (scale.factor == 1) return static_cast<T>(value / static_cast<T>(scale.divisor));
  const double scaled = static_cast<double>(value) * scale.factor / scale.divisor;
  constexpr double kLimit = std::is_signed_v<T> ? 0x1p63 : 0x1p64;
  if (scaled >= kLimit) return static_cast<T>(std::is_signed_v<T> ? INT64_MAX : UINT64_MAX);
  if (scaled <= -0x1p63) return static_cast<T>(INT64_MIN);
  return scaled < 0 ? static_cast<T>(static_cast<int64_t>(scaled)) : static_cast<T>(scaled);
}

template <class T>
void rescale(T* to, const T* from, size_t count, Scale scale) {
  if constexpr (std::is_integral_v<T>) {
    for (size_t i = 0; i < count; ++i) to[i] = scale_integer(from[i], scale);
  } else if constexpr (std::is_floating_point_v<T>) {
    const T factor = scale.as<T>();
#pragma omp simd
    for (size_t i = 0; i < count; ++i) to[i] = from[i] * factor;
  } else {
    rescale(&to->real, &from->real, 2 * count, scale);
  }
}

// Returns the values in the partial type, using `spare` only if they need any change.
template <class Partial, class In>
const Partial* load(const In* source, Partial* spare, size_t count, Scale scale) {
  const Partial* values = spare;
  if constexpr (std::is_same_v<In, Partial>) {
    values = source;
  } else {
    convert(spare, source, count);
  }
  if (scale.is_identity()) return values;
  rescale(spare, values, count, scale);
  return spare;
}

template <class Out, class Partial>
void store(Out* target, const Partial* values, Partial* spare, size_t count, Scale scale) {
  if (!scale.is_identity()) {
    rescale(spare, values, count, scale);
    values = spare;
  }
  if constexpr (!std::is_same_v<Out, Partial>) {
    convert(target, values, count);
  } else if (target != values) {
    std::memcpy(target, values, count * sizeof(Out));
  }
}

template <class Op, class T>
void combine(T* to, const T* a, const T* b, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) to[i] = Op::apply(a[i], b[i]);
}

// Averaging gradients in one pass over memory.
template <class Op, class T>
void combine_and_scale(T* to, const T* a, const T* b, size_t count, T factor) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) to[i] = Op::apply(a[i], b[i]) * factor;
}

template <class Op, class In, class Partial, class Out>
void reduce_blocks(const ReduceJob& job) {
  const Reduction& reduction = job.reduction;
  const Scale before = job.from == Form::Tensor ? Scale{reduction.prescale, 1} : Scale{};
  const Scale after =
      job.to == Form::Tensor ? Scale{reduction.postscale, reduction.divisor} : Scale{};
  constexpr size_t kBlock = kBlockBytes / sizeof(Partial);
  alignas(64) Partial running[kBlock];
  alignas(64) Partial spare[kBlock];

  for (size_t start = 0; start < job.elements; start += kBlock) {
    const size_t count = job.elements - start < kBlock ? job.elements - start : kBlock;
    Out* const target = reinterpret_cast<Out*>(job.target) + start;
    const auto source = [&](size_t index, Partial* room) {
      return load(reinterpret_cast<const In*>(job.sources[index]) + start, room, count, before);
    };
    const Partial* result = source(0, running);
    for (size_t index = 1; index < job.source_count; ++index) {
      const Partial* const next = source(index, spare);
      if constexpr (std::is_same_v<Out, Partial> && std::is_floating_point_v<Out>) {
        if (index + 1 == job.source_count) {
          combine_and_scale<Op>(target, result, next, count, after.as<Out>());
          result = nullptr;
          break;
        }
      }
      combine<Op>(running, result, next, count);
      result = running;
    }
    if (result) store(target, result, running, count, after);
  }
}

template <class Op, class T, class Partial>
void reduce_any_form(const ReduceJob& job) {
  if (job.from == Form::Tensor) {
    job.to == Form::Tensor ? reduce_blocks<Op, T, Partial, T>(job)
                           : reduce_blocks<Op, T, Partial, Partial>(job);
  } else {
    job.to == Form::Tensor ? reduce_blocks<Op, Partial, Partial, T>(job)
                           : reduce_blocks<Op, Partial, Partial, Partial>(job);
  }
}

template <class T, class Partial = T>
void reduce_any_op(const ReduceJob& job) {
  const ReduceOp op = job.reduction.op;
  if constexpr (std::is_arithmetic_v<Partial>) {
    if (op == ReduceOp::Min) return reduce_any_form<Min, T, Partial>(job);
    if (op == ReduceOp::Max) return reduce_any_form<Max, T, Partial>(job);
  }
  if (op == ReduceOp::Product) return reduce_any_form<Product, T, Partial>(job);
  reduce_any_form<Sum, T, Partial>(job);
}

inline void reduce_any_dtype(const ReduceJob& job) {
  switch (job.reduction.dtype) {
    case DType::Bool:
      return job.reduction.op == ReduceOp::Sum || job.reduction.op == ReduceOp::Max
                 ? reduce_any_form<Max, uint8_t, uint8_t>(job)
                 : reduce_any_form<Min, uint8_t, uint8_t>(job);
    case DType::Int8:
      return reduce_any_op<int8_t, int64_t>(job);
    case DType::Int16:
      return reduce_any_op<int16_t, int64_t>(job);
    case DType::Int32:
      return reduce_any_op<int32_t, int64_t>(job);
    case DType::Int64:
      return reduce_any_op<int64_t>(job);
    case DType::UInt8:
      return reduce_any_op<uint8_t, uint64_t>(job);
    case DType::UInt16:
      return reduce_any_op<uint16_t, uint64_t>(job);
    case DType::UInt32:
      return reduce_any_op<uint32_t, uint64_t>(job);
    case DType::UInt64:
      return reduce_any_op<uint64_t>(job);
    case DType::Float16:
      return reduce_any_op<Half, float>(job);
    case DType::BFloat16:
      return reduce_any_op<BFloat, float>(job);
    case DType::Float32:
      return reduce_any_op<float>(job);
    case DType::Float64:
      return reduce_any_op<double>(job);
    case DType::LongDouble:
      return reduce_any_op<long double>(job);
    case DType::Complex64:
      return reduce_any_op<Complex<float>>(job);
    case DType::Complex128:
      return reduce_any_op<Complex<double>>(job);
    case DType::Float8E4M3:
    case DType::Float8E5M2:
      __builtin_trap();  // refused at submission
  }
}

}  // namespace
}  // namespace hpcdl
