// Finds accesses to the GPU's memory that nothing orders, whether or not they happen to collide.
// Each stream has a vector clock, which events pass on to other streams and to the host.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>

// For each stream, how many of its accesses are known to have ended.
using Knowledge = std::map<const void*, long>;

inline void learn(Knowledge& own, const Knowledge& other) {
  for (const auto& [stream, count] : other) own[stream] = std::max(own[stream], count);
}

class AccessHistory {
 public:
  struct Access {
    const void* stream = nullptr;
    long number = 0;
    std::string what;
  };

  // Returns an earlier access that conflicts with this one and is not in `known`, or "".
  std::string add(size_t start, size_t bytes, bool writes, const Access& access, Knowledge known) {
    std::string conflict;
    const auto check = [&](const Access& earlier) {
      if (earlier.number > known[earlier.stream]) conflict = earlier.what;
    };
    const auto first = cut_at(start), end = cut_at(start + bytes);
    for (auto stretch = first; stretch != end; ++stretch) {
      check(stretch->second.write);
      if (!writes) stretch->second.reads[access.stream] = access;
      if (writes) {
        for (const auto& read : stretch->second.reads) check(read.second);
      }
    }
    if (writes) {
      stretches_.erase(first, end);
      stretches_[start].write = access;
    }
    return conflict;
  }

 private:
  struct Stretch {
    Access write;
    std::map<const void*, Access> reads;  // since that write
  };

  std::map<size_t, Stretch>::iterator cut_at(size_t at) {
    return stretches_.emplace(at, std::prev(stretches_.upper_bound(at))->second).first;
  }

  std::map<size_t, Stretch> stretches_{{0, {}}};  // each reaches to the next
};
