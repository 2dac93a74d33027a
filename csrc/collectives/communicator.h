// The route for host memory: shared memory within each node, and cross-node groups between nodes.
#pragma once

#include <optional>

#include "collectives/layout.h"
#include "collectives/node_group.h"
#include "collectives/peer_group.h"
#include "collectives/route.h"

namespace hpcdl {

class Communicator final : public Route {
 public:
  Communicator(Layout layout, std::unique_ptr<SharedWorkspace> workspace, Transport& transport,
               int tag);

  const Layout& layout() const { return layout_; }

  // Replaces `message` by the merge of everybody's.
  void merge_messages(Waiter& waiter, std::string& message, Merge merge);

  // Whether another member wants this one to enter merge_messages().
  bool peer_is_waiting();

  // Everybody's `mine`, which have one length, one after the other.
  std::vector<int64_t> allgather_numbers(Waiter& waiter, const std::vector<int64_t>& mine);

  Memory& memory() override { return memory_; }
  void allreduce(Waiter& waiter, const Reduction& reduction, Region input, Region output) override;
  void reducescatter(Waiter& waiter, const Reduction& reduction, const std::vector<Region>& blocks,
                     Region output) override;
  void allgather(Waiter& waiter, const std::vector<Region>& blocks) override;
  void broadcast(Waiter& waiter, Region data, size_t root) override;

  void alltoall(Waiter& waiter, const std::vector<Region>& sends,
                const std::vector<Region>& receives) override {
    on_one_node() ? node_.alltoall(waiter, sends, receives)
                  : everyone_.alltoall(waiter, sends, receives);
  }

 private:
  bool on_one_node() const { return layout_.nodes.size() == 1; }
  // How much of so many bytes each cross-node group carries at a time.
  size_t window_for(size_t bytes) const;
  void allreduce_within_node(Waiter& waiter, const Reduction& reduction, Region input,
                             Region output);
  // Reduces this member's input within the node, into `partials` unless it will do as it lies.
  Region node_terms(Waiter& waiter, const Reduction& reduction, const std::vector<Region>& inputs,
                    Region partials);
  void share_from(Waiter& waiter, size_t local_rank, Region data);
  std::vector<Region> on_my_node(const std::vector<Region>& by_member) const;

  const Layout layout_;
  NodeGroup node_;
  PeerGroup everyone_;
  std::optional<PeerGroup> cross_group_;  // absent on one node, and for a member in none
  HostMemory memory_;
  std::array<Buffer, 2> partials_;  // for windows in turn
  Buffer relayed_;
  std::string gathered_, merged_;
};

}  // namespace hpcdl
