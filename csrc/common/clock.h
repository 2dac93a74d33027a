#pragma once

#include <chrono>

namespace hpcdl {

using Clock = std::chrono::steady_clock;

// Slurm may suspend a whole job for hours, and no rank is to blame for that time. It shows as a
// gap in a wait that otherwise wakes several times a second.
inline constexpr std::chrono::seconds kShortestSuspension{2};

}  // namespace hpcdl
