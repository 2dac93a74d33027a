// The GPU's kernels. Each launch covers a batch of arrays: they are cut into tiles of one length,
// and a block of threads takes one tile, so small and large arrays share the device evenly.
#pragma once

#include "device/runtime.h"
#include "device/vendor.h"
#include "kernels/elements.h"

namespace hpcdl {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kLoadsInFlight = 8;  // per thread; memory is fast only with many at once
constexpr size_t kTile = kThreads * kLoadsInFlight * 2;
constexpr size_t kCopyTileBytes = kThreads * kLoadsInFlight * 16;

// Passed by value, so a launch needs no upload. A kernel's arguments may take 4 KiB.
template <class Array>
struct Batch {
  static constexpr unsigned kCapacity = 3900 / (sizeof(Array) + sizeof(unsigned));
  Array arrays[kCapacity];
  unsigned first_block[kCapacity];
  unsigned count;
};

template <class Array>
struct Tile {
  Array array;
  size_t start;
  unsigned elements;
};

template <size_t kLength, class Array>
__device__ __forceinline__ Tile<Array> my_tile(const Batch<Array>& batch) {
  unsigned low = 0, high = batch.count;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    if (batch.first_block[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const Array array = batch.arrays[low];
  const size_t start = (blockIdx.x - batch.first_block[low]) * kLength;
  const size_t left = array.elements - start;
  return {array, start, static_cast<unsigned>(left < kLength ? left : kLength)};
}

// target[i] = change(source[i]), where the two may be one array.
template <class From, class To, class Change>
__device__ __forceinline__ void map(const From* source, To* target, unsigned count, Change change) {
  unsigned at = threadIdx.x;
  for (; at + (kLoadsInFlight - 1) * kThreads < count; at += kLoadsInFlight * kThreads) {
    From values[kLoadsInFlight];
    for (unsigned i = 0; i < kLoadsInFlight; ++i) values[i] = source[at + i * kThreads];
    for (unsigned i = 0; i < kLoadsInFlight; ++i) target[at + i * kThreads] = change(values[i]);
  }
  for (; at < count; at += kThreads) target[at] = change(source[at]);
}

struct alignas(16) Word16 {
  uint32_t parts[4];
};

// Returns false if the arrays are not aligned for such words.
template <class Word>
__device__ __forceinline__ bool copy_words(const char* source, char* target, unsigned bytes) {
  if ((reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target) | bytes) %
          sizeof(Word) !=
      0) {
    return false;
  }
  map(reinterpret_cast<const Word*>(source), reinterpret_cast<Word*>(target), bytes / sizeof(Word),
      [](Word word) { return word; });
  return true;
}

__global__ void copy_kernel(const Batch<Piece> batch) {
  const auto tile = my_tile<kCopyTileBytes>(batch);
  const char* const source = tile.array.source + tile.start;
  char* const target = tile.array.target + tile.start;
  if (copy_words<Word16>(source, target, tile.elements)) return;
  if (copy_words<uint32_t>(source, target, tile.elements)) return;
  if (copy_words<uint16_t>(source, target, tile.elements)) return;
  copy_words<uint8_t>(source, target, tile.elements);
}

// A Scale as a kernel applies it. Factors are worked out on the host, since doubles are slow here.
template <class T, bool = std::is_integral_v<T>>
struct Scaler {
  explicit Scaler(Scale scale) : factor(scale.as<T>()) {}
  __device__ T operator()(T value) const { return value * factor; }
  T factor;
};

template <class T>
struct Scaler<T, true> {
  explicit Scaler(Scale scale) : scale(scale) {}
  __device__ T operator()(T value) const {
    return scale.is_identity() ? value : scale_integer(value, scale);
  }
  Scale scale;
};

template <class T>
struct Scaler<Complex<T>, false> {
  explicit Scaler(Scale scale) : part(scale) {}
  __device__ Complex<T> operator()(Complex<T> value) const {
    return {part(value.real), part(value.imaginary)};
  }
  Scaler<T> part;
};

template <class From, class Partial, class To>
__global__ void convert_kernel(const Batch<Piece> batch, const Scaler<Partial> before,
                               const Scaler<Partial> after) {
  const auto tile = my_tile<kTile>(batch);
  map(reinterpret_cast<const From*>(tile.array.source) + tile.start,
      reinterpret_cast<To*>(tile.array.target) + tile.start, tile.elements,
      [=](From value) { return cast<To>(after(before(cast<Partial>(value)))); });
}

template <class Op, class T>
__global__ void combine_kernel(const T* lower, const T* higher, T* target, size_t elements) {
  const size_t at = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at < elements) target[at] = Op::apply(lower[at], higher[at]);
}

template <class Bits>
__global__ void order_kernel(Bits* data, size_t count, bool encodes, bool is_min) {
  constexpr Bits kMagnitude = ~Bits{0} >> 1;
  constexpr int kFractionBits = sizeof(Bits) == 4 ? 23 : 52;
  constexpr Bits kInfinity = kMagnitude >> kFractionBits << kFractionBits;
  const size_t at = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= count) return;
  Bits bits = data[at];
  if (encodes && (bits & kMagnitude) > kInfinity) bits = is_min ? ~Bits{0} : kMagnitude;
  data[at] = bits > kMagnitude ? bits ^ kMagnitude : bits;
}

__global__ void mark_kernel(uint64_t* pinned, uint64_t value) {
  if (threadIdx.x == 0) GPU_STORE_FOR_HOST(pinned, value);
}

// Without atomics, so that the sums have the same bits in every run.
template <class T>
__global__ void dot_kernel(const Batch<VectorPair> batch, Products* results) {
  __shared__ double sums[3][kThreads];
  const auto tile = my_tile<kDotTile>(batch);
  const T* const a = reinterpret_cast<const T*>(tile.array.a) + tile.start;
  const T* const b = reinterpret_cast<const T*>(tile.array.b) + tile.start;
  double aa = 0, ab = 0, bb = 0;
  for (unsigned at = threadIdx.x; at < tile.elements; at += kThreads) {
    const double x = a[at], y = b[at];
    aa += x * x;
    ab += x * y;
    bb += y * y;
  }
  sums[0][threadIdx.x] = aa;
  sums[1][threadIdx.x] = ab;
  sums[2][threadIdx.x] = bb;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned thread = 1; thread < kThreads; ++thread) {
    aa += sums[0][thread];
    ab += sums[1][thread];
    bb += sums[2][thread];
  }
  results[blockIdx.x] = {aa, ab, bb};
}

// A zero word adds nothing. Sums of integers have the same bits in any order.
template <class Word>
__global__ void checksum_kernel(const Batch<Piece> batch) {
  __shared__ unsigned long long sums[kThreads];
  const auto tile = my_tile<kDotTile>(batch);
  const Word* const words = reinterpret_cast<const Word*>(tile.array.source) + tile.start;
  unsigned long long sum = 0;
  for (unsigned at = threadIdx.x; at < tile.elements; at += kThreads) {
    const uint64_t mixed = words[at] * ((2 * (tile.start + at) + 1) * 0x9e3779b97f4a7c15);
    sum += mixed ^ (mixed >> 32);
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned thread = 1; thread < kThreads; ++thread) sum += sums[thread];
  atomicAdd(reinterpret_cast<unsigned long long*>(tile.array.target), sum);
}

template <class T>
__global__ void blend_kernel(const Batch<VectorPair> batch) {
  const auto tile = my_tile<kTile>(batch);
  T* const a = reinterpret_cast<T*>(tile.array.a) + tile.start;
  const T* const b = reinterpret_cast<const T*>(tile.array.b) + tile.start;
  for (unsigned at = threadIdx.x; at < tile.elements; at += kThreads) {
    a[at] = static_cast<T>(tile.array.a_weight * a[at] + tile.array.b_weight * b[at]);
  }
}

}  // namespace
}  // namespace hpcdl
