#include "memory_network.h"

#include <cstring>

#include "harness.h"

namespace hpcdl::testing {

class MemoryNetwork::Endpoint final : public Transport {
 public:
  Endpoint(MemoryNetwork& network, int rank) : network_(network), rank_(rank) {}

  TransferPtr send(int peer, int tag, const char* data, size_t bytes) override {
    return network_.post(rank_, {rank_, peer, tag}, const_cast<char*>(data), bytes);
  }
  TransferPtr receive(int peer, int tag, char* data, size_t bytes) override {
    return network_.post(rank_, {peer, rank_, tag}, data, bytes);
  }
  bool poll() override { return network_.poll(rank_); }
  bool needs_polling() const override { return network_.style_ == NetworkStyle::Polled; }
  bool takes_shorter_messages(int) const override { return needs_polling(); }  // as MPI

  void wake_with(std::function<void()> wake) override {
    const std::lock_guard lock(network_.mutex_);
    network_.ports_[rank_].wake = std::move(wake);
  }
  void abort() override {
    const std::lock_guard lock(network_.mutex_);
    network_.cut(rank_);
  }

 private:
  MemoryNetwork& network_;
  const int rank_;
};

std::shared_ptr<Transport> MemoryNetwork::transport_of(int rank) {
  return std::make_shared<Endpoint>(*this, rank);
}

void MemoryNetwork::break_after(int rank, int transfers) {
  const std::lock_guard lock(mutex_);
  ports_[rank].transfers_left = transfers;
}

TransferPtr MemoryNetwork::post(int rank, Route route, char* data, size_t bytes) {
  CHECK(bytes > 0);
  const std::lock_guard lock(mutex_);
  if (ports_[rank].transfers_left-- == 0) cut(rank);
  if (ports_[rank].broken) throw TransportError("the cable was cut");

  const Posted mine{rank, data, bytes, std::make_shared<Transfer>()};
  std::deque<Posted>& queue = unmatched_[route];
  if (queue.empty() || queue.front().rank == rank) return queue.emplace_back(mine).transfer;

  const Posted theirs = queue.front();
  queue.pop_front();
  const bool sending = rank == std::get<0>(route);
  const Posted &source = sending ? mine : theirs, &target = sending ? theirs : mine;
  CHECK(style_ == NetworkStyle::Polled ? source.bytes <= target.bytes : bytes == theirs.bytes);
  std::memcpy(target.data, source.data, source.bytes);
  complete(mine);
  complete(theirs);
  return mine.transfer;
}

void MemoryNetwork::complete(const Posted& posted) {
  Port& port = ports_[posted.rank];
  port.completed.push_back(posted.transfer);
  if (style_ == NetworkStyle::Callback) port.wake();
}

bool MemoryNetwork::poll(int rank) {
  const std::lock_guard lock(mutex_);
  Port& port = ports_[rank];
  if (port.broken) throw TransportError("the cable was cut");
  const bool moved = !port.completed.empty();
  for (const TransferPtr& transfer : port.completed) transfer->parts_left = 0;
  port.completed.clear();
  return moved;
}

void MemoryNetwork::cut(int rank) {
  ports_[rank].broken = true;
  for (auto& entry : unmatched_) {
    if (!entry.second.empty() && entry.second.front().rank == rank) entry.second.clear();
  }
}

}  // namespace hpcdl::testing
