// A network between threads. It buffers nothing, so an algorithm that relies on eager sends hangs.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "transport/transport.h"

namespace hpcdl::testing {

enum class NetworkStyle { Callback, Polled };

class MemoryNetwork {
 public:
  MemoryNetwork(int size, NetworkStyle style) : style_(style), ports_(size) {}

  // The network must outlive it.
  std::shared_ptr<Transport> transport_of(int rank);

  // The rank's transport throws once it has started this many more transfers.
  void break_after(int rank, int transfers);

 private:
  class Endpoint;

  struct Posted {
    int rank;
    char* data;
    size_t bytes;
    TransferPtr transfer;
  };

  struct Port {
    std::vector<TransferPtr> completed;  // until the next poll
    std::function<void()> wake;
    int transfers_left = INT_MAX;
    bool broken = false;
  };

  using Route = std::tuple<int, int, int>;  // sender, receiver, tag

  TransferPtr post(int rank, Route route, char* data, size_t bytes);
  void complete(const Posted& posted);
  bool poll(int rank);
  void cut(int rank);

  const NetworkStyle style_;
  std::mutex mutex_;
  std::vector<Port> ports_;
  std::map<Route, std::deque<Posted>> unmatched_;  // all sends or all receives
};

}  // namespace hpcdl::testing
