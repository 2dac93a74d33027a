// The reduction loops, compiled once per instruction set. Everything here has internal linkage and
// calls no shared inline function: the linker could otherwise pick an AVX2 copy for all callers.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/elements.h"
#include "kernels/reduce.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace hpcdl {
namespace {

constexpr size_t kBlockBytes = 2048;  // the running result of a block stays in the L1 cache

template <class To, class From>
void convert(To* to, const From* from, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) to[i] = cast<To>(from[i]);
}

#ifdef __F16C__
inline void convert(float* to, const Half* from, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  for (; i < count; ++i) to[i] = cast<float>(from[i]);
}

inline void convert(Half* to, const float* from, size_t count) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  for (; i < count; ++i) to[i] = cast<Half>(from[i]);
}
#endif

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
void reduce_blocks(const ReduceJob& job, size_t first = 0) {
  const Reduction& reduction = job.reduction;
  const Scale before = job.from == Form::Tensor ? Scale{reduction.prescale, 1} : Scale{};
  const Scale after =
      job.to == Form::Tensor ? Scale{reduction.postscale, reduction.divisor} : Scale{};
  constexpr size_t kBlock = kBlockBytes / sizeof(Partial);
  alignas(64) Partial running[kBlock];
  alignas(64) Partial spare[kBlock];

  for (size_t start = first; start < job.elements; start += kBlock) {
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

inline void reduce_any_dtype(const ReduceJob& job) {
  with_types(job.reduction.dtype, [&](auto tensor, auto partial) {
    using Partial = decltype(partial);
    with_op<Partial>(job.reduction.op, [&](auto op) {
      reduce_any_form<decltype(op), decltype(tensor), Partial>(job);
    });
  });
}

}  // namespace
}  // namespace hpcdl
