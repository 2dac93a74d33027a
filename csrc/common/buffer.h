#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace hpcdl {

inline constexpr size_t kCacheLine = 64;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// For a result that is about to be written: its page faults would take longer than the collective.
inline void prefer_huge_pages(char* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// Uninitialised memory, aligned as TensorFlow demands of a buffer that it imports.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes)
      : data_(static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes + 1, kCacheLine)))),
        size_(bytes) {
    if (!data_) throw std::bad_alloc();
  }

  char* data() const { return data_.get(); }
  size_t size() const { return size_; }

  // For scratch space: growing drops the contents.
  char* at_least(size_t bytes) {
    if (!data_ || bytes > size_) *this = Buffer(bytes);
    return data();
  }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  size_t size_ = 0;
};

}  // namespace hpcdl
