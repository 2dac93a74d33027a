#include "collectives/gpu/direct_route.h"

namespace hpcdl {
namespace {

PeerGroup cross_groups_in_turn(const Layout& layout, Transport& transport, int tag,
                               Memory& memory) {
  std::vector<int> ranks;
  size_t me = 0;
  for (size_t local_rank = 0; local_rank < layout.largest_node; ++local_rank) {
    for (const std::vector<size_t>& node : layout.nodes) {
      if (local_rank >= node.size()) continue;
      if (node[local_rank] == layout.me) me = ranks.size();
      ranks.push_back(layout.ranks[node[local_rank]]);
    }
  }
  return PeerGroup(transport, tag, std::move(ranks), me, &memory);
}

}  // namespace

DirectRoute::DirectRoute(const Layout& layout, Transport& transport, int tag, GpuMemory& memory)
    : memory_(memory),
      me_(layout.me),
      by_rank_(transport, tag, layout.ranks, layout.me, &memory),
      by_cross_group_(cross_groups_in_turn(layout, transport, tag, memory)) {}

void DirectRoute::allreduce(Waiter& waiter, const Reduction& reduction, Region input,
                            Region output) {
  const size_t window = memory_.tensor_window(reduction.dtype);
  for (size_t at = 0; at < input.size(); at += window) {
    const Region part = input.slice(at, window);
    char* const partials = memory_.partials_of(reduction, part, Scratch::Partials);
    const Region terms(partials, Memory::partial_bytes(reduction.dtype, part.size()));
    by_cross_group_.allreduce(waiter, reduction, terms, partials, output.slice(at, window));
  }
}

void DirectRoute::reducescatter(Waiter& waiter, const Reduction& reduction,
                                const std::vector<Region>& blocks, Region output) {
  const size_t piece = memory_.tensor_window(reduction.dtype, blocks.size());
  for (size_t at = 0, end = longest(blocks); at < end; at += piece) {
    const std::vector<Region> pieces = slices(blocks, at, piece);
    char* const partials = memory_.partials_of(reduction, joined(pieces).all(), Scratch::Partials);
    std::vector<size_t> bounds = bounds_of(pieces);
    for (size_t& bound : bounds) bound /= info(reduction.dtype).bytes;
    const Region terms(partials, bounds.back() * element_bytes(reduction.dtype, Form::Partial));
    by_rank_.reduce_scatter(waiter, reduction, terms, partials, bounds, output.slice(at, piece));
  }
}

// One peer at a time, since all data passes through a window.
void DirectRoute::alltoall(Waiter& waiter, const std::vector<Region>& sends,
                           const std::vector<Region>& receives) {
  memory_.copy(sends[me_], receives[me_]);
  for (size_t shift = 1, size = sends.size(); shift < size; ++shift) {
    const size_t to = (me_ + shift) % size, from = (me_ + size - shift) % size;
    by_rank_.exchange(waiter, to, sends[to], from, receives[from]);
  }
}

}  // namespace hpcdl
