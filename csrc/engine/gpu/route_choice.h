// How the members of a process set settle on one route for their GPU tensors.
#pragma once

#include "collectives/communicator.h"
#include "engine/gpu/gpu_context.h"

namespace hpcdl {

struct GpuRouteChoice {
  std::string objection;  // if set, there is no route
  GpuRoute route = GpuRoute::Staged;
  size_t window_bytes = 0;
  bool all_have_nccl = false;
  bool all_have_mpi_threads = false;
};

// All members call it, and get the same answer. `context` is null on one that has used no GPU.
GpuRouteChoice choose_gpu_route(const GpuContext* context, const std::vector<std::string>& hosts,
                                Communicator& host, Waiter& waiter);

}  // namespace hpcdl
