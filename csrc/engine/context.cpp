#include "engine/context.h"

#include <algorithm>

namespace hpcdl {
namespace {

constexpr std::chrono::milliseconds kNewsTime{1000};

// How many ranks below `end` share this rank's node.
int neighbours_below(const EngineOptions& options, size_t end) {
  const std::vector<int>& nodes = options.node_of_rank;
  return static_cast<int>(std::count(nodes.begin(), nodes.begin() + end, nodes[options.rank]));
}

std::vector<int> local_ranks_of(const EngineOptions& options) {
  std::vector<int> local_ranks;
  int next = 0;
  for (const int node : options.node_of_rank) {
    local_ranks.push_back(node == options.node_of_rank[options.rank] ? next++ : -1);
  }
  return local_ranks;
}

std::function<void()> ringer(std::shared_ptr<NodeMemory> memory, int local_rank) {
  return [memory = std::move(memory), local_rank] { memory->doorbell(local_rank).ring(); };
}

}  // namespace

Context::Context(EngineOptions engine_options)
    : options(std::move(engine_options)),
      memory(std::make_shared<NodeMemory>(options.memory,
                                          neighbours_below(options, options.node_of_rank.size()))),
      local_rank(neighbours_below(options, options.rank)),
      doorbell(memory->doorbell(local_rank)),
      rings(*memory, local_rank),
      router(local_ranks_of(options), rings, options.network.get()),
      membership(std::make_shared<Membership>(options.rank, options.hosts, options.links,
                                              ringer(memory, local_rank))),
      recent_operations(std::make_shared<RecentOperations>(options.rank)),
      stall_watch(*membership, options.rank, options.hosts, options.stall_limits,
                  *recent_operations, options.read_stack),
      timeline(*membership, options.rank, options.hosts) {
  if (options.network) options.network->wake_with(ringer(memory, local_rank));
}

void Context::use_gpu(GpuOptions gpu_options) {
  if (gpu()) throw std::logic_error("the engine has a GPU already");
  owned_gpu_ = std::make_unique<GpuContext>(
      std::move(gpu_options), *membership, options.network.get(), program_thread,
      [this](const Failure& cause) { return stop(cause, true); });
  gpu_ = owned_gpu_.get();
  if (Transport* network = gpu_aware_network()) network->wake_with(ringer(memory, local_rank));
}

bool Context::has_stray_transfers() const {
  const Transport* const network = gpu_aware_network();
  return router.has_stray_transfers() || (network && network->has_stray_transfers());
}

Failure Context::stop(const Failure& cause, bool everyone) {
  membership->leave(cause, everyone);
  router.abort();
  if (Transport* network = gpu_aware_network()) network->abort();
  return *membership->own_failure();
}

Failure Context::stop_after_exception() {
  try {
    throw;
  } catch (const Failure& failure) {
    return stop(failure, false);
  } catch (const TransportError& error) {
    const std::optional<Failure> news = membership->await_news(kNewsTime);
    const std::string first = router.first_error();
    return stop(news.value_or(membership->caused_here("lost its network: " +
                                                      (first.empty() ? error.what() : first))),
                true);
  } catch (const nccl::Error& error) {
    const std::optional<Failure> loss = membership->await_loss(kNewsTime);
    return stop(loss.value_or(membership->caused_here(std::string("failed: ") + error.what())),
                true);
  } catch (const std::bad_alloc&) {
    return stop(membership->caused_here("ran out of memory"), true);
  } catch (const std::exception& error) {
    return stop(membership->caused_here(std::string("failed: ") + error.what()), true);
  }
}

void Context::stop_if_interrupted(const Interrupt& interrupt) {
  if (interrupt && interrupt()) stop(membership->caused_here("was interrupted"), true);
}

void Context::require(uint64_t key, const std::vector<int>& ranks) {
  if (const auto obstacle = membership->obstacle(key, ranks)) throw stop(*obstacle, false);
}

}  // namespace hpcdl
