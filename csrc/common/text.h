// Numbers as error messages show them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/clock.h"

namespace hpcdl {

inline std::string whole_seconds(Clock::duration time) {
  return std::to_string(std::chrono::duration_cast<std::chrono::seconds>(time).count()) + " s";
}

// "rank 3" or "ranks 0-2, 5", from sorted ranks.
inline std::string ranks_text(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (first > 0 ? ", " : "") + std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
  }
  return text;
}

// As Python shows a tuple, with * for an extent that may vary.
inline std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text = "(";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += (axis > 0 ? ", " : "") + (shape[axis] < 0 ? "*" : std::to_string(shape[axis]));
  }
  return text + (shape.size() == 1 ? ",)" : ")");
}

}  // namespace hpcdl
