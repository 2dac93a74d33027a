// How the members of a process set settle on one route for their GPU tensors.
#pragma once

#include "collectives/communicator.h"
#include "engine/context.h"

namespace hpcdl {

struct GpuRouteChoice {
  std::string objection;  // if set, there is no route
  GpuRoute route = GpuRoute::Staged;
  size_t window_bytes = 0;
  bool all_have_nccl = false;
};

// All members call it, and get the same answer.
GpuRouteChoice choose_gpu_route(Context& context, Communicator& host, Waiter& waiter);

}  // namespace hpcdl
