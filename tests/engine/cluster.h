// A job whose ranks are threads, and shorthands for the operations that tests submit.
#pragma once

#include "engine/engine.h"
#include "harness.h"
#include "memory_network.h"

namespace hpcdl::testing {

using Values = std::vector<float>;

// Small whole numbers that differ by rank and position, so that sums are exact in any order.
Values values_of(int rank, size_t count, int salt = 0);
Values sum_of(const std::vector<int>& ranks, size_t count, int salt = 0);
Values slice_of(const Values& values, size_t start, size_t count);

// An operation that owns its tensor, and frees it when it goes out of scope.
struct Call {
  Call(Kind kind, Values data = {}, std::optional<std::string> name = std::nullopt);
  Call(Call&&) = default;

  Tensor& tensor() const { return operation->tensors[0]; }
  Values result() const;  // waits

  Values input, output;
  OperationPtr operation;
  Handle handle;
};

struct Rank {
  Call start(Call call, Urgency urgency = Urgency::Prompt, ProcessSet set = nullptr) const;
  Values run(Call call, ProcessSet set = nullptr) const;
  void barrier() const { run({Kind::Barrier}); }

  int rank;
  int size;
  Engine& engine;
  ProcessSet world;
};

Call with_peer(Call call, int peer, int64_t tag = 0);

struct Topology {
  std::vector<int> node_of_rank;
  NetworkStyle style = NetworkStyle::Callback;
  size_t chunk_bytes = 256;
  size_t cache_capacity = 8;
  StallLimits stall_limits{};
};

// 1 to 9 ranks on even, uneven and interleaved nodes.
std::vector<Topology> all_topologies();

// Four ranks: on one node, and on uneven nodes with each style of network.
std::vector<Topology> four_rank_topologies();

class Cluster {
 public:
  // Called once a collective is matched, before its data moves.
  using Hook = std::function<void(int rank)>;

  explicit Cluster(const Topology& topology, const Hook& hook = {});

  // Runs `body` on all ranks at once, and returns when all have ended. Rank 0 runs on this thread,
  // which its engine takes for the program's main one.
  void run(const std::function<void(Rank&)>& body);

  Engine& engine(int rank) { return *engines_[rank]; }
  MemoryNetwork& network() { return network_; }

  // What the others see when the rank's process is killed.
  void cut_side_channel(int rank);

 private:
  MemoryNetwork network_;
  std::vector<std::vector<SideChannel::Link>> links_;
  std::vector<std::unique_ptr<Engine>> engines_;
  std::vector<Rank> ranks_;
};

void run_on(const std::vector<Topology>& topologies, const std::function<void(Rank&)>& body);
void in_threads(int count, const std::function<void(int)>& body);

}  // namespace hpcdl::testing
