#include "collectives/adasum.h"

#include <numeric>

namespace hpcdl {
namespace {

constexpr size_t kAdasumWindows = 8;  // fused tensors take up to so many, unless one is larger

// This member's shard of everybody's tensors, as partials: a row for each member, or node.
struct Shards {
  char* data;
  DType dtype;
  std::vector<size_t> bounds;  // cut a row into tensors, in elements

  char* row(size_t index) const { return data + index * bounds.back() * info(dtype).bytes; }

  void add_pairs(std::vector<VectorPair>& pairs, size_t a, size_t b) const {
    for (size_t tensor = 0; tensor + 1 < bounds.size(); ++tensor) {
      const size_t offset = bounds[tensor] * info(dtype).bytes;
      pairs.push_back({row(a) + offset, row(b) + offset, bounds[tensor + 1] - bounds[tensor]});
    }
  }
};

// Row 0 gets the result.
void walk_tree(Communicator& host, Memory& memory, Waiter& waiter, const Shards& shards,
               size_t rows) {
  for (size_t stride = 1; stride < rows; stride *= 2) {
    std::vector<VectorPair> pairs;
    for (size_t left = 0; left + stride < rows; left += 2 * stride) {
      shards.add_pairs(pairs, left, left + stride);
    }
    std::vector<Products> products = memory.dot_products(waiter, shards.dtype, pairs);
    const Region sums(products.data(), products.size() * sizeof(Products));
    host.allreduce(waiter, {DType::Float64, ReduceOp::Sum}, sums, sums);
    for (size_t index = 0; index < pairs.size(); ++index) {
      pairs[index].a_weight = adasum_weight(products[index].ab, products[index].aa);
      pairs[index].b_weight = adasum_weight(products[index].ab, products[index].bb);
    }
    memory.blend(shards.dtype, pairs);
  }
}

// Room for `bytes` from each of the senders, one after the other.
std::vector<Region> places_for(const std::vector<size_t>& senders, size_t members, char* data,
                               size_t bytes) {
  std::vector<Region> places(members);
  for (size_t row = 0; row < senders.size(); ++row)
    places[senders[row]] = Region(data + row * bytes, bytes);
  return places;
}

// Sends inputs[i] to member i, and returns what came from the senders as rows of partials.
char* collect_rows(Route& route, Waiter& waiter, const Reduction& reduction,
                   std::vector<Region> inputs, const std::vector<size_t>& senders, size_t me) {
  Memory& memory = route.memory();
  if (std::any_of(inputs.begin(), inputs.end(),
                  [](Region input) { return input.size() > 0 && !input.contiguous(); })) {
    const std::vector<size_t> bounds = bounds_of(inputs);
    const Region packed(memory.scratch(Scratch::Outgoing, bounds.back()), bounds.back());
    memory.copy(joined(inputs).all(), packed);
    inputs = split(packed, bounds);
  }
  const size_t bytes = senders.size() * inputs[me].size();
  char* const received = memory.scratch(Scratch::Shards, bytes);
  route.alltoall(waiter, inputs, places_for(senders, inputs.size(), received, inputs[me].size()));
  const bool widens = info(reduction.dtype).partial != reduction.dtype;
  return memory.partials_of(reduction, Region(received, bytes),
                            widens ? Scratch::Widened : Scratch::Shards);
}

// Returns a row for each node. Within a node, the member with the local rank of a shard's owner
// averages that shard, so only the averages cross the network.
char* collect_node_averages(Route& route, Waiter& waiter, const Reduction& reduction,
                            const std::vector<Region>& inputs, const Layout& layout) {
  Memory& memory = route.memory();
  const std::vector<size_t>& neighbours = layout.my_node();
  const auto reducer = [&](const std::vector<size_t>& node, size_t owner) {
    return node[layout.places[owner].local_rank % node.size()];
  };
  const auto widened = [&](size_t bytes) { return Memory::partial_bytes(reduction.dtype, bytes); };

  std::vector<SpanList> by_reducer(layout.size());
  for (size_t owner = 0; owner < layout.size(); ++owner)
    by_reducer[reducer(neighbours, owner)].add(inputs[owner]);
  char* const rows =
      collect_rows(route, waiter, reduction, regions_of(by_reducer), neighbours, layout.me);
  const DType partial = info(reduction.dtype).partial;
  const size_t row_bytes = widened(by_reducer[layout.me].size());
  for (size_t local_rank = 1; local_rank < neighbours.size(); ++local_rank) {
    const double weight = local_rank + 1 == neighbours.size() ? 1.0 / neighbours.size() : 1;
    memory.blend(partial, {{rows, rows + local_rank * row_bytes, row_bytes / info(partial).bytes,
                            weight, weight}});
  }
  if (layout.nodes.size() == 1) return rows;

  std::vector<Region> averages(layout.size());
  for (size_t owner = 0, at = 0; owner < layout.size(); at += averages[owner++].size()) {
    if (reducer(neighbours, owner) == layout.me)
      averages[owner] = Region(rows + at, widened(inputs[owner].size()));
  }
  std::vector<size_t> my_reducers;
  for (const std::vector<size_t>& node : layout.nodes)
    my_reducers.push_back(reducer(node, layout.me));
  const size_t shard_bytes = averages[layout.me].size();
  char* const received = memory.scratch(Scratch::Outgoing, my_reducers.size() * shard_bytes);
  route.alltoall(waiter, averages, places_for(my_reducers, layout.size(), received, shard_bytes));
  return received;
}

void adasum_fused(Communicator& host, Route& route, Waiter& waiter, const Reduction& reduction,
                  const std::vector<AdasumTensor>& tensors, bool average_nodes) {
  const Layout& layout = host.layout();
  const size_t unit = info(reduction.dtype).bytes;

  // Each tensor is cut on its own, so that its bits do not depend on what it is fused with.
  std::vector<SpanList> inputs(layout.size()), outputs(layout.size());
  Shards shards{nullptr, info(reduction.dtype).partial, {0}};
  for (const AdasumTensor& tensor : tensors) {
    const std::vector<size_t> cuts = even_bounds(tensor.input.size() / unit, layout.size(), unit);
    for (size_t member = 0; member < layout.size(); ++member) {
      inputs[member].add(tensor.input.slice(cuts[member], cuts[member + 1] - cuts[member]));
      outputs[member].add(tensor.output.slice(cuts[member], cuts[member + 1] - cuts[member]));
    }
    shards.bounds.push_back(inputs[layout.me].size() / unit);
  }
  std::vector<size_t> everybody(layout.size());
  std::iota(everybody.begin(), everybody.end(), 0);
  shards.data =
      average_nodes
          ? collect_node_averages(route, waiter, reduction, regions_of(inputs), layout)
          : collect_rows(route, waiter, reduction, regions_of(inputs), everybody, layout.me);
  walk_tree(host, route.memory(), waiter, shards,
            average_nodes ? layout.nodes.size() : layout.size());

  route.memory().write_result(reduction, shards.data, outputs[layout.me].all());
  route.allgather(waiter, regions_of(outputs));
}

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

// The tree of two members on one node, for unscaled float32 or float64 on the host. Passing the
// inputs through the cache twice is faster than collecting them, and takes no working memory.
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
      products[segment.tensor] += dot_products(dtype, theirs_and_mine(segment));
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

}  // namespace

void adasum(Communicator& host, Route& route, Waiter& waiter, const Reduction& reduction,
            const std::vector<AdasumTensor>& tensors, bool average_nodes) {
  SharedWorkspace* const workspace = &route == &host ? host.workspace_of_pair() : nullptr;
  if (workspace && !average_nodes && info(reduction.dtype).partial == reduction.dtype &&
      reduction.prescale == 1 && reduction.postscale == 1) {
    return adasum_of_pair(host, *workspace, waiter, reduction.dtype, tensors);
  }
  const size_t most_bytes = kAdasumWindows * route.memory().window_bytes();
  for (auto first = tensors.begin(), end = first; first != tensors.end(); first = end) {
    size_t bytes = (end++)->input.size();
    while (end != tensors.end() && (bytes += end->input.size()) <= most_bytes) ++end;
    adasum_fused(host, route, waiter, reduction, {first, end}, average_nodes);
  }
}

}  // namespace hpcdl
