// Reads another process's memory in one copy, where the system allows that.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <cstdint>
#include <random>

#include "common/region.h"

namespace hpcdl {

// A process of this node, as it describes itself to the others.
struct PeerProcess {
  pid_t id;
  const uint64_t* token_address;
  uint64_t token;

  static PeerProcess self() {
    static const uint64_t own = uint64_t{std::random_device()()} << 32 | std::random_device()();
    return {getpid(), &own, own};
  }

  // The token shows that `id` is not a stranger's, as it may be in another PID namespace.
  bool is_readable() const {
    uint64_t found = 0;
    return read(token_address, Region(&found, sizeof found)) && found == token;
  }

  // Returns whether it has filled all of `target`.
  bool read(const void* address, Region target) const {
    bool is_whole = true;
    target.for_each([&](char* piece, size_t at, size_t bytes) {
      for (size_t done = 0; is_whole && done < bytes;) {  // a call moves less than 2 GiB
        const iovec local{piece + done, bytes - done};
        const iovec remote{static_cast<char*>(const_cast<void*>(address)) + at + done,
                           bytes - done};
        const ssize_t moved = process_vm_readv(id, &local, 1, &remote, 1, 0);
        is_whole = moved > 0;
        done += moved;
      }
    });
    return is_whole;
  }
};

}  // namespace hpcdl
