// A tiny allreduce rides on the ballot that proposes it. If all members propose just that
// operation in one round, as blocking calls do, it takes no pass of its own.
#pragma once

#include <string>
#include <string_view>

#include "ops/operation.h"

namespace hpcdl {

// Empty if the operation cannot ride.
void write_rider(const Operation& operation, std::string& rider);

// Appends the reduction of two riders of one operation.
void merge_riders(std::string_view lower, std::string_view higher, std::string& merged);

// Gives the operation its result, with the bits that a pass would give.
void deliver_rider(std::string_view rider, size_t members, Operation& operation);

}  // namespace hpcdl
