#include "collectives/adasum.h"

namespace hpcdl {
namespace {

// A stretch of each half of a tensor, and its place in the trays.
struct Stretch {
  size_t tensor;
  size_t tray_offset;
  Region own_input, own_output;  // of the half that this member works on
  Region other_input, other_output;
};
using TrayLoad = std::vector<Stretch>;

// Cuts are counted from a half's start, so that its bits do not depend on what it is fused with.
std::vector<TrayLoad> plan_loads(const Board& board, size_t unit,
                                 const std::vector<AdasumTensor>& tensors) {
  const size_t room = board.tray_bytes();
  std::vector<TrayLoad> loads;
  size_t filled = room;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const AdasumTensor& tensor = tensors[index];
    const size_t half = (tensor.input.size() / unit + 1) / 2 * unit;
    const size_t own = board.me() * half, other = half - own;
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

void adasum_of_pair(Communicator& host, Board& board, Waiter& waiter, DType dtype,
                    const std::vector<AdasumTensor>& tensors) {
  const size_t unit = info(dtype).bytes, peer = 1 - board.me();
  const std::vector<TrayLoad> loads = plan_loads(board, unit, tensors);
  const auto in_tray = [&](const Stretch& stretch) {
    return board.tray(peer) + stretch.tray_offset;
  };
  const auto trade_inputs = [&](const TrayLoad& load) {
    for (const Stretch& stretch : load) stretch.other_input.copy_to(in_tray(stretch));
    board.swap_trays(waiter);
  };
  const auto theirs_and_mine = [&](const Stretch& stretch) {
    return VectorPair{in_tray(stretch), stretch.own_input.contiguous(),
                      stretch.own_input.size() / unit};
  };

  std::vector<Products> products(tensors.size());
  for (const TrayLoad& load : loads) {
    trade_inputs(load);
    for (const Stretch& stretch : load) {
      const Products part = dot_products(dtype, theirs_and_mine(stretch));
      Products& sum = products[stretch.tensor];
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

  for (const TrayLoad& load : loads) {
    trade_inputs(load);
    for (const Stretch& stretch : load) {
      const Products& whole = products[stretch.tensor];
      VectorPair pair = theirs_and_mine(stretch);
      pair.a_weight = adasum_weight(whole.ab, whole.aa);
      pair.b_weight = adasum_weight(whole.ab, whole.bb);
      blend(dtype, pair);
      stretch.own_output.copy_from(pair.a);
    }
    board.swap_trays(waiter);
    for (const Stretch& stretch : load) stretch.other_output.copy_from(in_tray(stretch));
  }
}

}  // namespace hpcdl
