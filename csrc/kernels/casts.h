// Conversions between element types, rounding to nearest even. Only for reduce_loops.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace hpcdl {
namespace {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, class From>
To cast(From value) {
  return static_cast<To>(value);
}

template <>
inline float cast<float, BFloat>(BFloat value) {
  return bit_cast<float>(static_cast<uint32_t>(value) << 16);
}

template <>
inline BFloat cast<BFloat, float>(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return static_cast<BFloat>((value != value ? bits | 0x400000 : rounded) >> 16);
}

constexpr uint32_t kFloatInfinity = 0x7f800000;
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

template <>
inline float cast<float, Half>(Half value) {
  const uint32_t sign = (static_cast<uint32_t>(value) & 0x8000) << 16;
  const uint32_t magnitude = static_cast<uint32_t>(value) & 0x7fff;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + kHalfRebias;
  return bit_cast<float>(sign | (magnitude < 0x400    ? subnormal
                                 : magnitude < 0x7c00 ? normal
                                                      : normal | kFloatInfinity));
}

template <>
inline Half cast<Half, float>(float value) {
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
  uint32_t magnitude;
  if (bits > kFloatInfinity) {
    magnitude = 0x7e00 | ((bits >> 13) & 0x3ff);
  } else if (bits >= bit_cast<uint32_t>(0x1p16f)) {
    magnitude = 0x7c00;
  } else if (bits >= bit_cast<uint32_t>(0x1p-14f)) {
    magnitude = (bits - kHalfRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
  } else {
    // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    magnitude = bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f) - bit_cast<uint32_t>(0.5f);
  }
  return static_cast<Half>(sign | magnitude);
}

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

}  // namespace
}  // namespace hpcdl
