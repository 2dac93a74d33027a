// What ranks send to the timeline's writer. Times are nanoseconds on the sender's steady clock.
//
// A record is a set key, a round number and two texts: the ready time of each operation, and, from
// the set's first member alone, a TimelineBatch followed by a TimelineOperation, a name and a shape
// for each operation.
#pragma once

#include "ops/operation.h"

namespace hpcdl {

constexpr int64_t kNoTime = 0;

inline int64_t nanoseconds_of(Clock::time_point time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time.time_since_epoch()).count();
}

// All members count rounds alike. A message is a round of its own, with its rank as the key.
using TimelineRound = std::pair<uint64_t, uint64_t>;

enum class Medium : uint8_t { SharedMemory, Network, Nccl, MpiCollective };

struct TimelineBatch {
  int64_t matched, finished;
  uint64_t members;
  uint64_t bytes;
};

struct TimelineOperation {
  int64_t blocked_since;
  uint64_t bytes;
  int32_t peer;
  Kind kind;
  ReduceOp op;
  DType dtype;
  Medium medium;
};

}  // namespace hpcdl
