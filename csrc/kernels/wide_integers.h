// Averages and scales 64-bit integers in 128 bits. Only for dispatch.cpp: GPUs lack the type.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/elements.h"
#include "kernels/reduce.h"

namespace hpcdl {
namespace {

using Wide = __int128;
using UnsignedWide = unsigned __int128;

// Far beyond any result, and so small that the sum over all ranks fits.
constexpr UnsignedWide kLargestScaled = UnsignedWide{1} << 96;

// Rounded down, and at most kLargestScaled.
UnsignedWide exact_product(UnsignedWide value, double factor) {
  if (static_cast<double>(value) * factor >= 0x1p96) return kLargestScaled;
  int exponent = 0;
  const auto mantissa = static_cast<uint64_t>(std::ldexp(std::frexp(factor, &exponent), 53));
  const int shift = 53 - exponent;
  if (shift <= 0) return value * mantissa << -shift;
  // The product of up to 181 bits is high * 2^64 + low.
  const UnsignedWide lower_half = UnsignedWide{static_cast<uint64_t>(value)} * mantissa;
  const UnsignedWide high = (value >> 64) * mantissa + (lower_half >> 64);
  const auto low = static_cast<uint64_t>(lower_half);
  return shift < 64 ? high << (64 - shift) | low >> shift : high >> std::min(shift - 64, 127);
}

// Truncates toward zero.
Wide scale_wide(Wide value, Scale scale) {
  if (scale.factor == 1) return scale.divisor == 1 ? value : value / scale.divisor;
  // Where a double has every digit, its rounding is wanted: 10 times 0.3 is 3, as for any integer.
  const auto rough = static_cast<double>(value);
  if (std::max(std::abs(rough), std::abs(rough * scale.factor)) < 0x1p53) {
    return scale_integer(static_cast<int64_t>(value), scale);
  }
  const auto bits = static_cast<UnsignedWide>(value);
  const auto magnitude = static_cast<Wide>(
      exact_product(value < 0 ? -bits : bits, std::abs(scale.factor)) / scale.divisor);
  return (value < 0) != (scale.factor < 0) ? -magnitude : magnitude;
}

Wide combine_wide(ReduceOp op, Wide a, Wide b) {
  if (op == ReduceOp::Min) return std::min(a, b);
  if (op == ReduceOp::Max) return std::max(a, b);
  const auto x = static_cast<UnsignedWide>(a), y = static_cast<UnsignedWide>(b);
  return static_cast<Wide>(op == ReduceOp::Product ? x * y : x + y);
}

template <class T>
void reduce_wide(const ReduceJob& job) {
  const Reduction& reduction = job.reduction;
  const auto load = [&](size_t source, size_t at) {
    Wide value = 0;
    if (job.from == Form::Partial) {
      std::memcpy(&value, job.sources[source] + at * sizeof value, sizeof value);
      return value;
    }
    return scale_wide(reinterpret_cast<const T*>(job.sources[source])[at], {reduction.prescale, 1});
  };
  for (size_t at = 0; at < job.elements; ++at) {
    Wide total = load(0, at);
    for (size_t source = 1; source < job.source_count; ++source) {
      total = combine_wide(reduction.op, total, load(source, at));
    }
    if (job.to == Form::Partial) {
      std::memcpy(job.target + at * sizeof total, &total, sizeof total);
    } else {
      reinterpret_cast<T*>(job.target)[at] = static_cast<T>(
          std::clamp<Wide>(scale_wide(total, {reduction.postscale, reduction.divisor}), INT64_MIN,
                           std::is_signed_v<T> ? Wide{INT64_MAX} : Wide{UINT64_MAX}));
    }
  }
}

}  // namespace
}  // namespace hpcdl
