// Reads another process's memory in one copy, where the system allows that.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <cstdint>
#include <random>

#include "common/region.h"

namespace hpcdl {

// An address in a process of this node.
struct PeerAddress {
  pid_t process;
  const char* data;

  static PeerAddress of(const void* own) { return {getpid(), static_cast<const char*>(own)}; }

  // Returns whether it has filled all of `target`.
  bool read(size_t offset, Region target) const {
    bool is_whole = true;
    target.for_each([&](char* piece, size_t at, size_t bytes) {
      for (size_t done = 0; is_whole && done < bytes;) {  // a call moves less than 2 GiB
        const iovec local{piece + done, bytes - done};
        const iovec remote{const_cast<char*>(data) + offset + at + done, bytes - done};
        const ssize_t moved = process_vm_readv(process, &local, 1, &remote, 1, 0);
        is_whole = moved > 0;
        done += moved;
      }
    });
    return is_whole;
  }
};

// Lets a peer find out if it may read this process. In another PID namespace, the number would be
// a stranger's.
struct ReadProbe {
  PeerAddress address;
  uint64_t expected;

  static ReadProbe of_this_process() {
    static const uint64_t token = uint64_t{std::random_device()()} << 32 | std::random_device()();
    return {PeerAddress::of(&token), token};
  }

  bool succeeds() const {
    uint64_t found = 0;
    return address.read(0, Region(&found, sizeof found)) && found == expected;
  }
};

}  // namespace hpcdl
