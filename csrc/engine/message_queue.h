// Sends and receives. The receiver asks for a message; the sender answers the oldest request with
// the same set and tag, and the data follows the answer. So messages overtake each other only
// across tags, nothing is buffered, and both sides see a mismatch.
//
// A GPU tensor travels as a copy in host memory.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "engine/operation_queue.h"

namespace hpcdl {

class MessageQueue final : public OperationQueue {
 public:
  using OperationQueue::OperationQueue;

 private:
  using Channel = std::pair<uint64_t, int64_t>;  // set and tag

  struct Envelope {
    uint64_t set_key;
    int64_t tag;
    uint64_t elements;
    uint64_t dtype;

    Channel channel() const { return {set_key, tag}; }
  };

  struct Message {
    OperationPtr operation;
    Envelope envelope;
    TransferPtr envelope_sent{}, data_moved{};
    int64_t matched = kNoTime;
  };
  using Messages = std::list<Message>;  // transports hold addresses in it

  struct Listener {
    Envelope envelope;
    TransferPtr arrival;
  };

  struct Peer {
    std::map<Channel, Messages> sends, receives;  // not yet matched
    std::map<Channel, std::deque<Envelope>> requests;
    Listener for_request, for_reply;
    Messages moving;

    bool is_busy() const { return !sends.empty() || !receives.empty() || !moving.empty(); }
  };

  void advance(Waiter& waiter) override;
  void check() override;
  std::vector<int> ranks_needed(const Operation& message) const override { return {message.peer}; }

  void copy_on_gpu(Waiter& waiter, const char* source, char* target, size_t bytes);
  void stage(Waiter& waiter, Operation& operation);
  void deliver(Waiter& waiter, Operation& operation);
  void begin(const OperationPtr& operation);
  bool progress(int rank, Peer& peer);
  std::optional<Envelope> listen(int rank, int tag, Listener& listener);
  void answer_requests(int rank, Peer& peer, Channel channel);
  Message& match(Peer& peer, std::map<Channel, Messages>& waiting, const Envelope& theirs);
  uint64_t pair_key(int rank) const;

  // Only for the driver.
  std::map<int, Peer> peers_;
  std::vector<OperationPtr> finished_;
};

}  // namespace hpcdl
