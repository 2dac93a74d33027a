#include "engine/gpu/gpu_runner.h"

#include "common/text.h"
#include "ops/executor.h"

namespace hpcdl {

GpuRunner::GpuRunner(GpuContext& context, Communicator& host, Transport& router, uint64_t set_key,
                     int tag, const GpuRouteChoice& choice)
    : context_(context),
      host_(host),
      set_key_(set_key),
      ranks_(std::make_shared<std::vector<int>>(host.layout().ranks)),
      route_(choice.route),
      // Horovod's scripts scale the learning rate for this if nccl_built() is true.
      adasum_averages_nodes_(choice.all_have_nccl),
      memory_(context_.gpu, choice.window_bytes, route_ == GpuRoute::Mpi),
      staged_(host, memory_) {
  if (route_ == GpuRoute::OneRank) {
    direct_.emplace(host.layout(), router, tag, memory_);  // it sends nothing
  } else if (route_ == GpuRoute::Mpi) {
    Transport& network = *context_.options.gpu_aware_network;
    network.guard_calls_with([gpu = context_.gpu] { return std::make_shared<Gpu::Scope>(*gpu); });
    direct_.emplace(host.layout(), network, tag, memory_);
    if (choice.all_have_mpi_threads) {
      mpi_.emplace(network.collectives_among(*ranks_, tag), host.layout().me, memory_,
                   choice.window_bytes);
    }
  }
}

GpuRunner::~GpuRunner() {
  if (route_ == GpuRoute::Mpi && context_.options.gpu_aware_network->has_stray_transfers()) {
    memory_.abandon();
  }
}

size_t GpuRunner::run(Waiter& waiter, const std::vector<OperationPtr>& batch, uint64_t step) {
  const Gpu::Scope current(*context_.gpu);  // NCCL goes by the thread's current GPU
  if (uses_nccl()) return run_on_nccl(waiter, batch, step);
  if (!direct_) return enqueue(staged_, waiter, batch);
  if (route_ == GpuRoute::Mpi) waiter.keep_polling(*context_.options.gpu_aware_network);
  return enqueue(*direct_, waiter, batch);
}

size_t GpuRunner::run_on_nccl(Waiter& waiter, const std::vector<OperationPtr>& batch,
                              uint64_t step) {
  if (!nccl_) connect_nccl(waiter, batch.front()->timeouts.own_or(context_.options.nccl_timeout));
  context_.nccl_watch.launching({set_key_, step, ranks_, batch.front()});
  const size_t passes = enqueue(*nccl_, waiter, batch);
  context_.nccl_watch.launched(memory_.stream());
  return passes;
}

void GpuRunner::connect_nccl(Waiter& waiter, Clock::duration limit) {
  const GpuOptions& options = context_.options;
  const size_t me = host_.layout().me;
  nccl::UniqueId id{};
  if (me == 0) options.nccl->check(options.nccl->GetUniqueId(&id));
  host_.broadcast(waiter, Region(&id, sizeof id), 0);

  const auto communicator = std::make_shared<nccl::Communicator>(
      options.nccl, context_.gpu, id, static_cast<int>(ranks_->size()), static_cast<int>(me));
  const auto deadline = limit.count() > 0 ? Clock::now() + limit : Clock::time_point::max();
  waiter.until(Awaited::Event, [&] { return communicator->is_ready() || Clock::now() > deadline; });
  if (!communicator->is_ready()) {
    throw std::runtime_error(
        "NCCL did not connect " + ranks_text(*ranks_) + " within " + whole_seconds(limit) +
        "; NCCL_DEBUG=INFO shows its progress, and NCCL_SOCKET_IFNAME picks its interface");
  }
  context_.nccl_watch.adopt(communicator);
  nccl_.emplace(communicator, me, memory_, staged_);
}

size_t GpuRunner::enqueue(Route& route, Waiter& waiter, const std::vector<OperationPtr>& batch) {
  Gpu& gpu = *context_.gpu;
  for (const OperationPtr& operation : batch) {
    GpuWork& work = *operation->gpu;
    if (work.ready) work.ready->precede(memory_.stream());
    if (!work.allocate) continue;
    // Frameworks hand out memory that earlier kernels on the same stream may still be using.
    work.allocate = [this, &gpu, stream = work.stream, allocate = std::move(work.allocate)](
                        size_t index, size_t bytes) {
      char* const data = allocate(index, bytes);
      gpu.record(stream)->precede(memory_.stream());
      return data;
    };
  }
  supply_identities(waiter, batch);
  const Side side{host_, route, staged_, true, adasum_averages_nodes_, mpi_ ? &*mpi_ : nullptr};
  const size_t passes = execute(side, waiter, batch);
  const Gpu::EventPtr finished = memory_.record();
  for (const OperationPtr& operation : batch) operation->gpu->finished = finished;
  return passes;
}

// For the operations that stand in for a rank that has joined.
void GpuRunner::supply_identities(Waiter& waiter, const std::vector<OperationPtr>& batch) {
  std::vector<Tensor*> absent;
  size_t bytes = 0;
  for (const OperationPtr& operation : batch) {
    if (operation->gpu->ready) continue;
    for (Tensor& tensor : operation->tensors) {
      if (!tensor.is_on_gpu()) continue;
      absent.push_back(&tensor);
      bytes += round_up(tensor.bytes(), kCacheLine);
    }
  }
  if (bytes == 0) return;
  char* zeros = memory_.zeros(bytes);
  for (Tensor* tensor : absent) {
    tensor->input = tensor->output = zeros;
    zeros += round_up(tensor->bytes(), kCacheLine);
    if (tensor->result.size() == 0) continue;
    memory_.copy(Region(tensor->result.data(), tensor->bytes()),
                 Region(tensor->output, tensor->bytes()));
    memory_.settle(waiter);  // the host's copy goes with the round
  }
}

}  // namespace hpcdl
