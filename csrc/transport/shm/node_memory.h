// transport/shm/: the memory that a node's ranks share.
#pragma once

#include <algorithm>

#include "transport/doorbell.h"
#include "transport/shm/shared_file.h"

namespace hpcdl {

// The layout of a node's shared file: a header, a doorbell for each rank, a ring for each ordered
// pair of ranks, and after those whatever process sets reserve. All zeros is a valid first state.
class NodeMemory {
 public:
  struct Ring {
    alignas(kCacheLine) std::atomic<uint64_t> written;
    alignas(kCacheLine) std::atomic<uint64_t> read;
    char* data() { return reinterpret_cast<char*>(this + 1); }
  };

  NodeMemory(std::shared_ptr<SharedFile> file, int ranks)
      : file_(std::move(file)),
        ranks_(ranks),
        ring_bytes_(std::clamp(kAllRingsBytes / (ranks_ * ranks_) / kCacheLine * kCacheLine,
                               kSmallestRing, kLargestRing)),
        fixed_bytes_(round_up(ring_offset(ranks_ * ranks_), kLargestPage)),
        base_(file_->map(0, fixed_bytes_)) {}

  SharedFile& file() const { return *file_; }
  int ranks() const { return static_cast<int>(ranks_); }
  size_t ring_bytes() const { return ring_bytes_; }

  Doorbell& doorbell(int rank) const { return at<Doorbell>(kCacheLine + rank * sizeof(Doorbell)); }
  Ring& ring(int from, int to) const { return at<Ring>(ring_offset(from * ranks_ + to)); }

  // Returns the offset of a range that nobody has used.
  uint64_t reserve(size_t bytes) {
    return fixed_bytes_ + at<std::atomic<uint64_t>>(0).fetch_add(round_up(bytes, kLargestPage));
  }

 private:
  static constexpr size_t kLargestPage = 64 << 10;
  static constexpr size_t kAllRingsBytes = 16 << 20;
  static constexpr size_t kSmallestRing = 4 << 10;
  static constexpr size_t kLargestRing = 256 << 10;

  size_t ring_offset(size_t index) const {
    return kCacheLine + ranks_ * sizeof(Doorbell) + index * (sizeof(Ring) + ring_bytes_);
  }

  template <class T>
  T& at(size_t offset) const {
    return *reinterpret_cast<T*>(base_.get() + offset);
  }

  const std::shared_ptr<SharedFile> file_;
  const size_t ranks_;
  const size_t ring_bytes_;
  const size_t fixed_bytes_;
  const std::shared_ptr<char> base_;
};

}  // namespace hpcdl
