#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "common/buffer.h"

namespace hpcdl {

// Wakes the sleeping threads of one rank, from any process that maps it. Ringing costs one load
// while nobody sleeps. Publish with a sequentially consistent write or under a mutex, then ring.
class alignas(kCacheLine) Doorbell {
 public:
  void ring() {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Sleeps unless `ready()`, which it returns. `longest` is under a second.
  template <class Ready>
  bool sleep_unless(Ready& ready, std::chrono::nanoseconds longest) {
    const Sleeper sleeper(sleepers_);
    const uint32_t rings = rings_.load();
    if (ready()) return true;
    const timespec timeout{0, static_cast<long>(longest.count())};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout, nullptr, 0);
    return false;
  }

 private:
  struct Sleeper {
    explicit Sleeper(std::atomic<uint32_t>& count) : count(count) { ++count; }
    ~Sleeper() { --count; }
    std::atomic<uint32_t>& count;
  };

  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace hpcdl
