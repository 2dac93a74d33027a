#include "cluster.h"

#include <sys/socket.h>

#include <numeric>

namespace hpcdl::testing {
namespace {

std::string description_of(const Topology& topology) {
  std::string text = topology.style == NetworkStyle::Polled ? "polled" : "callback";
  text += " network, ranks on nodes";
  for (const int node : topology.node_of_rank) text += " " + std::to_string(node);
  return text;
}

// A binary tree, so that news has to be relayed.
std::vector<std::vector<SideChannel::Link>> link_ranks(int size) {
  std::vector<std::vector<SideChannel::Link>> links(size);
  for (int child = 1; child < size; ++child) {
    const int parent = (child - 1) / 2;
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    links[child].push_back({sockets[0], parent});
    links[parent].push_back({sockets[1], child});
  }
  return links;
}

}  // namespace

Values values_of(int rank, size_t count, int salt) {
  Values values(count);
  float* const data = values.data();
  for (size_t at = 0; at < count; ++at) data[at] = (at * (rank + 2) + rank * 31 + salt * 7) % 1009;
  return values;
}

Values sum_of(const std::vector<int>& ranks, size_t count, int salt) {
  Values sum(count);
  for (const int rank : ranks) {
    const Values part = values_of(rank, count, salt);
    std::transform(part.data(), part.data() + count, sum.data(), sum.data(), std::plus<>());
  }
  return sum;
}

Values slice_of(const Values& values, size_t start, size_t count) {
  return {values.begin() + start, values.begin() + start + count};
}

Call::Call(Kind kind, Values data, std::optional<std::string> name)
    : input(std::move(data)), output(input.size(), -1), operation(std::make_shared<Operation>()) {
  operation->kind = kind;
  operation->name = std::move(name);
  if (kind == Kind::Barrier || kind == Kind::Join) return;
  Tensor& tensor = operation->tensors.emplace_back();
  tensor.shape = {static_cast<int64_t>(input.size())};
  tensor.input = reinterpret_cast<char*>(input.data());
  tensor.output = reinterpret_cast<char*>(output.data());
}

Values Call::result() const {
  handle.wait();
  if (operation->kind != Kind::Allgather && operation->kind != Kind::Alltoall) return output;
  const auto* const data = reinterpret_cast<float*>(tensor().result.data());
  return {data, data + tensor().result_rows * tensor().elements(1)};
}

Call with_peer(Call call, int peer, int64_t tag) {
  call.operation->peer = peer;
  call.operation->tag = tag;
  return call;
}

Call Rank::start(Call call, Urgency urgency, ProcessSet set) const {
  call.handle = engine.submit(set ? set : world, call.operation, urgency);
  return call;
}

Values Rank::run(Call call, ProcessSet set) const {
  return start(std::move(call), Urgency::Blocking, std::move(set)).result();
}

std::vector<Topology> all_topologies() {
  constexpr NetworkStyle kPolled = NetworkStyle::Polled;
  return {{{0}},
          {{0, 0}},
          {{0, 1}, kPolled},
          {{0, 0, 0}},
          {{0, 1, 2}},
          {{0, 0, 1, 1}, kPolled},
          {{0, 1, 1, 1}},
          {{0, 0, 0, 0, 0}},
          {{1, 0, 1, 0, 1}, kPolled},
          {{0, 1, 2, 3, 4, 5}},
          {{0, 0, 0, 0, 0, 1, 1}},
          {{0, 1, 2, 3, 4, 0, 1, 0}, kPolled},
          {{0, 0, 1, 1, 1, 2, 2, 2, 2}}};
}

std::vector<Topology> four_rank_topologies() {
  return {{{0, 0, 0, 0}}, {{0, 0, 1, 2}}, {{0, 1, 1, 1}, NetworkStyle::Polled}};
}

Cluster::Cluster(const Topology& topology, const Hook& hook)
    : network_(topology.node_of_rank.size(), topology.style),
      links_(link_ranks(topology.node_of_rank.size())) {
  describe_case(description_of(topology));
  const int size = static_cast<int>(links_.size());
  std::map<int, std::shared_ptr<SharedFile>> memories;
  for (const int node : topology.node_of_rank) memories[node] = std::make_shared<SharedFile>();
  for (int rank = 0; rank < size; ++rank) {
    EngineOptions options;
    options.rank = rank;
    options.node_of_rank = topology.node_of_rank;
    options.hosts.clear();
    for (const int node : topology.node_of_rank)
      options.hosts.push_back("node" + std::to_string(node));
    options.memory = memories[topology.node_of_rank[rank]];
    if (memories.size() > 1) options.network = network_.transport_of(rank);
    options.links = links_[rank];
    if (hook) options.before_data = [hook, rank] { hook(rank); };
    options.chunk_bytes = topology.chunk_bytes;
    options.cache_capacity = topology.cache_capacity;
    options.stall_limits = topology.stall_limits;
    engines_.push_back(std::make_unique<Engine>(std::move(options)));
    ranks_.push_back({rank, size, *engines_.back(), nullptr});
  }
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  run([&](Rank& me) { me.world = me.engine.add_set(everyone); });
}

void Cluster::run(const std::function<void(Rank&)>& body) {
  in_threads(ranks_.size(), [&](int rank) { body(ranks_[rank]); });
}

void Cluster::cut_side_channel(int rank) {
  for (const SideChannel::Link& link : links_[rank]) shutdown(link.socket, SHUT_WR);
}

void run_on(const std::vector<Topology>& topologies, const std::function<void(Rank&)>& body) {
  for (const Topology& topology : topologies) Cluster(topology).run(body);
}

void in_threads(int count, const std::function<void(int)>& body) {
  const auto guarded = [&body](int index) {
    try {
      body(index);
    } catch (const std::exception& error) {
      fail(__FILE__, __LINE__, "thread " + std::to_string(index) + " threw: " + error.what());
    }
  };
  std::vector<std::thread> threads;
  for (int index = 1; index < count; ++index) threads.emplace_back(guarded, index);
  guarded(0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace hpcdl::testing
