#include "collectives/adasum.h"

namespace hpcdl {
namespace {

// A segment of each half of a tensor, and its place in the pairwise buffers.
struct Segment {
  size_t tensor;
  size_t buffer_offset;
  Region own_input, own_output;  // of the half that this member works on
  Region other_input, other_output;
};
using Load = std::vector<Segment>;

// Cuts are counted from a half's start, so that its bits do not depend on what it is fused with.
std::vector<Load> plan_loads(const SharedWorkspace& workspace, size_t unit,
                             const std::vector<AdasumTensor>& tensors) {
  const size_t room = workspace.pair_buffer_bytes();
  std::vector<Load> loads;
  size_t filled = room;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const AdasumTensor& tensor = tensors[index];
    const size_t half = (tensor.input.size() / unit + 1) / 2 * unit;
    const size_t own = workspace.me() * half, other = half - own;
    for (size_t at = 0; at < half; at += room) {
      const size_t bytes = std::min(room, half - at);
      if (filled + bytes > room) {
        loads.emplace_back();
        filled = 0;
      }
      loads.back().push_back(
          {index, filled, tensor.input.slice(own + at, bytes), tensor.output.slice(own + at, bytes),
           tensor.input.slice(other + at, bytes), tensor.output.slice(other + at, bytes)});
      filled += bytes;
    }
  }
  return loads;
}

}  // namespace

void adasum_of_pair(Communicator& host, SharedWorkspace& workspace, Waiter& waiter, DType dtype,
                    const std::vector<AdasumTensor>& tensors) {
  const size_t unit = info(dtype).bytes, peer = 1 - workspace.me();
  const std::vector<Load> loads = plan_loads(workspace, unit, tensors);
  const auto in_buffer = [&](const Segment& segment) {
    return workspace.pair_buffer(peer) + segment.buffer_offset;
  };
  const auto trade_inputs = [&](const Load& load) {
    for (const Segment& segment : load) segment.other_input.copy_to(in_buffer(segment));
    workspace.swap_pair_buffers(waiter);
  };
  const auto theirs_and_mine = [&](const Segment& segment) {
    return VectorPair{in_buffer(segment), segment.own_input.contiguous(),
                      segment.own_input.size() / unit};
  };

  std::vector<Products> products(tensors.size());
  for (const Load& load : loads) {
    trade_inputs(load);
    for (const Segment& segment : load) {
      const Products part = dot_products(dtype, theirs_and_mine(segment));
      Products& sum = products[segment.tensor];
      sum = {sum.aa + part.aa, sum.ab + part.ab, sum.bb + part.bb};
    }
  }
  // For the sum, `a` has to mean the same member on both.
  const auto change_sides = [&] {
    if (peer == 0) return;
    for (Products& each : products) std::swap(each.aa, each.bb);
  };
  const Region sums(products.data(), products.size() * sizeof(Products));
  change_sides();
  host.allreduce(waiter, {DType::Float64, ReduceOp::Sum}, sums, sums);
  change_sides();

  for (const Load& load : loads) {
    trade_inputs(load);
    for (const Segment& segment : load) {
      const Products& whole = products[segment.tensor];
      VectorPair pair = theirs_and_mine(segment);
      pair.a_weight = adasum_weight(whole.ab, whole.aa);
      pair.b_weight = adasum_weight(whole.ab, whole.bb);
      blend(dtype, pair);
      segment.own_output.copy_from(pair.a);
    }
    workspace.swap_pair_buffers(waiter);
    for (const Segment& segment : load) segment.other_output.copy_from(in_buffer(segment));
  }
}

}  // namespace hpcdl
