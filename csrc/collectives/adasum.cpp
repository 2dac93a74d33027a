#include "collectives/adasum.h"

#include <numeric>

namespace hpcdl {
namespace {

constexpr size_t kAdasumWindows = 8;  // fused tensors take up to so many, unless one is larger

// This member's shard of everybody's tensors, as partials: a row for each member.
struct Shards {
  char* data;
  DType dtype;
  std::vector<size_t> bounds;  // cut a row into tensors, in elements

  char* row(size_t member) const { return data + member * bounds.back() * info(dtype).bytes; }

  void add_pairs(std::vector<VectorPair>& pairs, size_t a, size_t b, double weight = 1) const {
    for (size_t tensor = 0; tensor + 1 < bounds.size(); ++tensor) {
      const size_t offset = bounds[tensor] * info(dtype).bytes;
      pairs.push_back(
          {row(a) + offset, row(b) + offset, bounds[tensor + 1] - bounds[tensor], weight, weight});
    }
  }
};

// Leaves each node's average in the row of its first member, and returns those members.
std::vector<size_t> average_each_node(const Layout& layout, Memory& memory, const Shards& shards) {
  for (size_t seat = 1; seat < layout.largest_node; ++seat) {
    std::vector<VectorPair> pairs;
    for (const std::vector<size_t>& node : layout.nodes) {
      if (seat >= node.size()) continue;
      shards.add_pairs(pairs, node[0], node[seat], seat + 1 == node.size() ? 1.0 / node.size() : 1);
    }
    memory.blend(shards.dtype, pairs);
  }
  std::vector<size_t> leaves;
  for (const std::vector<size_t>& node : layout.nodes) leaves.push_back(node[0]);
  return leaves;
}

// Row 0 gets the result.
void walk_tree(Communicator& host, Memory& memory, Waiter& waiter, const Shards& shards,
               const std::vector<size_t>& leaves) {
  for (size_t stride = 1; stride < leaves.size(); stride *= 2) {
    std::vector<VectorPair> pairs;
    for (size_t left = 0; left + stride < leaves.size(); left += 2 * stride) {
      shards.add_pairs(pairs, leaves[left], leaves[left + stride]);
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

// Sends inputs[i] to member i, and returns what came from everybody as partials.
char* collect_shards(Route& route, Waiter& waiter, const Reduction& reduction,
                     std::vector<Region> inputs, size_t me) {
  Memory& memory = route.memory();
  if (std::any_of(inputs.begin(), inputs.end(),
                  [](Region input) { return input.size() > 0 && !input.contiguous(); })) {
    const std::vector<size_t> bounds = bounds_of(inputs);
    const Region packed(memory.scratch(Scratch::Outgoing, bounds.back()), bounds.back());
    memory.copy(joined(inputs).all(), packed);
    inputs = split(packed, bounds);
  }
  const size_t bytes = inputs.size() * inputs[me].size();
  const Region received(memory.scratch(Scratch::Shards, bytes), bytes);
  route.alltoall(waiter, inputs,
                 split(received, even_bounds(inputs.size(), inputs.size(), inputs[me].size())));
  const bool widens = info(reduction.dtype).partial != reduction.dtype;
  return memory.partials_of(reduction, received, widens ? Scratch::Widened : Scratch::Shards);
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
  shards.data = collect_shards(route, waiter, reduction, regions_of(inputs), layout.me);

  std::vector<size_t> leaves(layout.size());
  std::iota(leaves.begin(), leaves.end(), 0);
  if (average_nodes) leaves = average_each_node(layout, route.memory(), shards);
  walk_tree(host, route.memory(), waiter, shards, leaves);

  route.memory().write_result(reduction, shards.data, outputs[layout.me].all());
  route.allgather(waiter, regions_of(outputs));
}

}  // namespace

void adasum(Communicator& host, Route& route, Waiter& waiter, const Reduction& reduction,
            const std::vector<AdasumTensor>& tensors, bool average_nodes) {
  Board* const board = &route == &host ? host.board_of_pair() : nullptr;
  if (board && !average_nodes && info(reduction.dtype).partial == reduction.dtype &&
      reduction.prescale == 1 && reduction.postscale == 1) {
    return adasum_of_pair(host, *board, waiter, reduction.dtype, tensors);
  }
  const size_t most_bytes = kAdasumWindows * route.memory().window_bytes();
  for (auto first = tensors.begin(), end = first; first != tensors.end(); first = end) {
    size_t bytes = (end++)->input.size();
    while (end != tensors.end() && (bytes += end->input.size()) <= most_bytes) ++end;
    adasum_fused(host, route, waiter, reduction, {first, end}, average_nodes);
  }
}

}  // namespace hpcdl
