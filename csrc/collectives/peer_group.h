// Collectives over point-to-point messages, for any number of members. All but alltoall take a
// logarithmic number of steps.
#pragma once

#include <string>
#include <string_view>

#include "collectives/memory.h"

namespace hpcdl {

// Combines two messages. It must be associative; `lower` comes from the lower members.
using Merge = void (*)(std::string_view lower, std::string_view higher, std::string& merged);

class PeerGroup {
 public:
  // `ranks` are the members' numbers in the transport, and `me` indexes them.
  // Data lies in `memory`, or without one on the host.
  PeerGroup(Transport& transport, int tag, std::vector<int> ranks, size_t me,
            Memory* memory = nullptr);
  PeerGroup(const PeerGroup&) = delete;

  size_t size() const { return ranks_.size(); }

  // Replaces `message` by the merge of everybody's.
  void merge_messages(Waiter& waiter, std::string& message, Merge merge);

  // Whether a partner has entered merge_messages(). The next call must be that or this.
  bool peer_is_waiting();

  // Reduces `partials`, which it overwrites, into the finished `output`.
  void allreduce(Waiter& waiter, const Reduction& reduction, char* partials, Region output);

  // Block i of `partials` is bounds[i] to bounds[i + 1], in elements. Member i receives its
  // finished reduction in `output`.
  void reduce_scatter(Waiter& waiter, const Reduction& reduction, char* partials,
                      const std::vector<size_t>& bounds, Region output);

  // Member i has bounds[i] to bounds[i + 1] of `all`, in bytes. Afterwards everybody has all.
  void allgather(Waiter& waiter, Region all, const std::vector<size_t>& bounds);

  void broadcast(Waiter& waiter, Region data, size_t root);

  // Each region is contiguous.
  void alltoall(Waiter& waiter, const std::vector<Region>& sends,
                const std::vector<Region>& receives);

  // Sends and receives at once. Either region may be empty.
  void exchange(Waiter& waiter, size_t to, Region send, size_t from, Region receive);

 private:
  // The start of a message whose size the receiver does not know. Most fit in whole.
  struct Head {
    size_t bytes;
    char start[120];
  };

  // One step of recursive doubling.
  struct Step {
    size_t partner;
    bool sends;
    bool receives;  // merges if it also sends, else replaces
    Head head{};
    TransferPtr head_arrival{};
  };

  void expect_head(Step& step);
  void trade_messages(Waiter& waiter, Step& step, const std::string& mine);

  void wait_for(Waiter& waiter, Awaited awaited, const TransferPtr& transfer);

  Transport& transport_;
  const int tag_;
  const std::vector<int> ranks_;
  const size_t me_;
  std::vector<Step> doubling_;
  std::vector<size_t> halvings_;  // size(), half of it rounded up, and so on down to 1
  HostMemory host_memory_;
  Memory& memory_;
  std::string theirs_, merged_;
};

}  // namespace hpcdl
