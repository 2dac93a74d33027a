// Runs matched operations on a communicator, fusing those that can share a pass.
#pragma once

#include "collectives/communicator.h"
#include "engine/operation.h"

namespace hpcdl {

// Every member passes the same operations in the same order. Returns the number of passes made.
size_t execute(Communicator& communicator, Waiter& waiter, const std::vector<OperationPtr>& batch);

}  // namespace hpcdl
