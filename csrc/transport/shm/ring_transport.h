#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "transport/shm/node_memory.h"
#include "transport/transport.h"

namespace hpcdl {

// Messages between two ranks of a node. They pass through the pair's ring in tagged frames.
class RingTransport final : public Transport {
 public:
  RingTransport(NodeMemory& memory, int me) : memory_(memory), me_(me), peers_(memory.ranks()) {}

  TransferPtr send(int peer, int tag, const char* data, size_t bytes) override;
  TransferPtr receive(int peer, int tag, char* data, size_t bytes) override;
  bool poll() override;
  void abort() override;

 private:
  struct Message {
    int tag;
    char* rest;
    size_t bytes_left;
    TransferPtr transfer;

    // Returns true when nothing is left.
    bool advance(size_t bytes);
  };

  struct Peer {
    std::deque<Message> sends;
    std::multimap<int, Message> receives;  // by tag, oldest first
    // Frames that stood ahead of an awaited one, and that nobody has asked for yet.
    std::map<int, std::string> early;
  };

  bool write_frames(int peer);
  bool read_frames(int peer);
  void deliver(Peer& peer, int tag, const char* data, size_t bytes);
  void refuse_if_aborted() const;

  NodeMemory& memory_;
  const int me_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  bool aborted_ = false;
};

}  // namespace hpcdl
