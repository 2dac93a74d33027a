#include "collectives/communicator.h"

namespace hpcdl {

// Up to here an extra sync or message costs more than the work that sharding would save.
constexpr size_t kUnshardedBytes = 4 << 10;
constexpr size_t kUnshardedPairBytes = 32 << 10;

Communicator::Communicator(Layout layout, std::unique_ptr<SharedWorkspace> workspace,
                           Transport& transport, int tag)
    : layout_(std::move(layout)),
      node_(std::move(workspace)),
      everyone_(transport, tag, layout_.ranks, layout_.me) {
  const auto [node, local_rank] = layout_.my_place();
  if (on_one_node() || local_rank >= layout_.cross_groups) return;
  std::vector<int> ranks;
  for (const auto& members : layout_.nodes) ranks.push_back(layout_.ranks[members[local_rank]]);
  cross_group_.emplace(transport, tag, std::move(ranks), node);
}

std::vector<Region> Communicator::on_my_node(const std::vector<Region>& by_member) const {
  std::vector<Region> by_local_rank;
  for (const size_t member : layout_.my_node()) by_local_rank.push_back(by_member[member]);
  return by_local_rank;
}

void Communicator::share_from(Waiter& waiter, size_t local_rank, Region data) {
  std::vector<Region> parts(local_rank + 1);
  parts[local_rank] = data;
  node_.share(waiter, parts);
}

void Communicator::merge_messages(Waiter& waiter, std::string& message, Merge merge) {
  const bool leads = node_.me() == 0;
  gathered_.clear();
  node_.exchange_messages(waiter, message, [this, merge](std::string_view next) {
    if (node_.me() != 0 && !on_one_node()) return;
    if (gathered_.empty()) {
      gathered_ = next;
    } else {
      merge(gathered_, next, merged_);
      gathered_.swap(merged_);
    }
  });
  if (on_one_node()) return message.swap(gathered_);
  if (leads) cross_group_->merge_messages(waiter, gathered_, merge);
  node_.exchange_messages(waiter, gathered_, [&](std::string_view result) {
    if (!result.empty()) message = result;
  });
}

bool Communicator::peer_is_waiting() {
  return node_.peer_is_waiting() ||
         (cross_group_ && node_.me() == 0 && cross_group_->peer_is_waiting());
}

void Communicator::allreduce(Waiter& waiter, const Reduction& reduction, Region input,
                             Region output) {
  const size_t unsharded = node_.size() == 2 ? kUnshardedPairBytes : kUnshardedBytes;
  if (on_one_node() && (node_.size() == 1 || input.size() <= unsharded)) {
    return node_.allreduce(waiter, reduction, input, output);
  }
  const size_t window = on_one_node() ? node_.chunk_bytes() * node_.size()
                                      : kWindowBytes * layout_.cross_groups /
                                            element_bytes(reduction.dtype, Form::Partial) *
                                            element_bytes(reduction.dtype, Form::Tensor);
  for (size_t at = 0; at < input.size(); at += window) {
    allreduce_window(waiter, reduction, input.slice(at, window), output.slice(at, window));
  }
}

// A member reduces one shard within the node, then in its cross-node group, and shares it.
void Communicator::allreduce_window(Waiter& waiter, const Reduction& reduction, Region input,
                                    Region output) {
  const size_t unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t owners = input.size() <= kUnshardedBytes ? 1 : layout_.cross_groups;
  const std::vector<size_t> bounds = even_bounds(input.size() / unit, owners, unit);
  const std::vector<Region> shards = split(output, bounds);
  const Region shard = node_.me() < owners ? shards[node_.me()] : Region();

  if (on_one_node()) {
    node_.reduce_scatter(waiter, reduction, split(input, bounds), shard, Form::Tensor);
  } else {
    const size_t bytes = shard.size() / unit * element_bytes(reduction.dtype, Form::Partial);
    char* partials = bytes == shard.size() ? shard.contiguous() : nullptr;
    if (!partials) partials = partials_.at_least(bytes);
    node_.reduce_scatter(waiter, reduction, split(input, bounds), Region(partials, bytes),
                         Form::Partial);
    if (bytes > 0) cross_group_->allreduce(waiter, reduction, partials, shard);
  }
  node_.share(waiter, shards);
}

void Communicator::reducescatter(Waiter& waiter, const Reduction& reduction,
                                 const std::vector<Region>& blocks, Region output) {
  if (on_one_node()) return node_.reduce_scatter(waiter, reduction, blocks, output, Form::Tensor);
  const size_t partial_bytes = element_bytes(reduction.dtype, Form::Partial);
  const size_t piece = std::max<size_t>(1, kWindowBytes / layout_.nodes.size() / partial_bytes) *
                       element_bytes(reduction.dtype, Form::Tensor);
  std::vector<Region> pieces(blocks.size());
  // The first block is the longest.
  for (size_t at = 0; at < blocks[0].size(); at += piece) {
    for (size_t member = 0; member < blocks.size(); ++member) {
      pieces[member] = blocks[member].slice(at, piece);
    }
    for (size_t local_rank = 0; local_rank < layout_.largest_node;
         local_rank += layout_.cross_groups) {
      reducescatter_local_ranks(waiter, reduction, pieces, local_rank, output.slice(at, piece));
    }
  }
}

// Cross-node group c reduces the blocks of the members at first_local_rank + c. On uneven nodes
// these may be in no such group, and get their result passed on.
void Communicator::reducescatter_local_ranks(Waiter& waiter, const Reduction& reduction,
                                             const std::vector<Region>& blocks,
                                             size_t first_local_rank, Region output) {
  const size_t unit = element_bytes(reduction.dtype, Form::Tensor);
  const size_t my_local_rank = node_.me();
  std::vector<SpanList> lists(layout_.cross_groups);
  std::vector<size_t> bounds{0};
  for (size_t group = 0; group < layout_.cross_groups; ++group) {
    for (const auto& members : layout_.nodes) {
      const size_t local_rank = first_local_rank + group;
      if (local_rank < members.size()) lists[group].add(blocks[members[local_rank]]);
      if (group == my_local_rank) bounds.push_back(lists[group].size() / unit);
    }
  }
  const size_t bytes = bounds.back() * element_bytes(reduction.dtype, Form::Partial);
  char* const partials = partials_.at_least(bytes);
  node_.reduce_scatter(waiter, reduction, regions_of(lists), Region(partials, bytes),
                       Form::Partial);

  const std::vector<size_t>& neighbours = layout_.my_node();
  if (cross_group_ && first_local_rank == 0) {
    cross_group_->reduce_scatter(waiter, reduction, partials, bounds, output);
  } else if (cross_group_) {
    const size_t local_rank = first_local_rank + my_local_rank;
    const size_t member = local_rank < neighbours.size() ? neighbours[local_rank] : layout_.me;
    const size_t result_bytes = member == layout_.me ? 0 : blocks[member].size();
    const Region result(relayed_.at_least(result_bytes), result_bytes);
    cross_group_->reduce_scatter(waiter, reduction, partials, bounds, result);
    everyone_.exchange(waiter, member, result, layout_.me, {});
  } else if (my_local_rank >= first_local_rank &&
             my_local_rank < first_local_rank + layout_.cross_groups) {
    everyone_.exchange(waiter, layout_.me, {}, neighbours[my_local_rank - first_local_rank],
                       output);
  }
}

// Each block reaches a node once: group c carries those of local ranks c, c + groups, and so on.
void Communicator::allgather(Waiter& waiter, const std::vector<Region>& blocks) {
  node_.share(waiter, on_my_node(blocks));
  if (on_one_node()) return;

  SpanList carried;
  std::vector<size_t> bounds{0};
  std::vector<SpanList> foreign(layout_.cross_groups);
  for (const auto& members : layout_.nodes) {
    for (size_t local_rank = 0; local_rank < members.size(); ++local_rank) {
      const size_t group = local_rank % layout_.cross_groups;
      if (group == node_.me()) carried.add(blocks[members[local_rank]]);
      if (&members != &layout_.my_node()) foreign[group].add(blocks[members[local_rank]]);
    }
    bounds.push_back(carried.size());
  }
  if (cross_group_) cross_group_->allgather(waiter, carried.all(), bounds);

  node_.share(waiter, regions_of(foreign));
}

std::vector<int64_t> Communicator::allgather_numbers(Waiter& waiter,
                                                     const std::vector<int64_t>& mine) {
  std::vector<int64_t> all(mine.size() * layout_.size());
  std::copy(mine.begin(), mine.end(), all.data() + layout_.me * mine.size());
  allgather(waiter, split(Region(all.data(), all.size() * sizeof(int64_t)),
                          even_bounds(all.size(), layout_.size(), sizeof(int64_t))));
  return all;
}

void Communicator::broadcast(Waiter& waiter, Region data, size_t root) {
  const auto [root_node, root_local_rank] = layout_.places[root];
  const bool root_is_here = root_node == layout_.my_place().node;
  const size_t group = root_local_rank % layout_.cross_groups;
  for (size_t at = 0; at < data.size(); at += kWindowBytes) {
    const Region window = data.slice(at, kWindowBytes);
    if (root_is_here) share_from(waiter, root_local_rank, window);
    if (cross_group_ && node_.me() == group) cross_group_->broadcast(waiter, window, root_node);
    if (!root_is_here) share_from(waiter, group, window);
  }
}

}  // namespace hpcdl
