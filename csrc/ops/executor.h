// Runs matched operations on a route, fusing those that can share a pass.
#pragma once

#include "collectives/communicator.h"
#include "ops/operation.h"

namespace hpcdl {

// Where a batch runs. A group may mix CPU and GPU tensors, so each side takes only its own.
struct Side {
  Communicator& host;  // carries sizes and splits
  Route& route;
  Route& through_host;  // for 128-bit integers, which GPUs lack
  bool on_gpu = false;
  bool adasum_averages_nodes = false;

  bool takes(const Tensor& tensor) const { return tensor.is_on_gpu() == on_gpu; }
  Route& route_for(const Reduction& reduction) const {
    return info(reduction.dtype).partial == DType::Int128 ? through_host : route;
  }
};

Reduction reduction_of(const Operation& operation, const Tensor& tensor, size_t members);

// Every member passes the same operations in the same order. Returns the number of passes made.
size_t execute(const Side& side, Waiter& waiter, const std::vector<OperationPtr>& batch);

}  // namespace hpcdl
