#include "engine/gpu/route_choice.h"

#include "common/text.h"

namespace hpcdl {
namespace {

struct Capabilities {
  bool has_gpu, has_nccl, has_gpu_aware_mpi, has_mpi_threads, prefers_mpi;
  GpuRoute wanted;
  uint32_t card;  // tells apart the GPUs of one host
  uint64_t window_bytes;
};

Capabilities capabilities_of(const GpuContext* context) {
  if (!context) return {};
  const GpuOptions& options = context->options;
  const std::string bus_id = context->gpu->enter()->bus_id(options.index);
  return {true,
          options.nccl != nullptr,
          options.gpu_aware_network != nullptr,
          options.has_mpi_threads,
          options.prefers_mpi,
          options.wanted_route,
          static_cast<uint32_t>(std::hash<std::string>()(bus_id)),
          options.window_bytes};
}

}  // namespace

GpuRouteChoice choose_gpu_route(const GpuContext* context, const std::vector<std::string>& hosts,
                                Communicator& host, Waiter& waiter) {
  const Layout& layout = host.layout();
  std::vector<Capabilities> all(layout.size());
  all[layout.me] = capabilities_of(context);
  host.allgather(waiter, split(Region(all.data(), all.size() * sizeof(Capabilities)),
                               even_bounds(all.size(), all.size(), sizeof(Capabilities))));

  std::vector<int> no_gpu, no_nccl, no_mpi, dissenters;
  std::set<std::pair<std::string, uint32_t>> cards;
  GpuRouteChoice choice;
  choice.window_bytes = all[0].window_bytes;
  const GpuRoute wanted = all[0].wanted;
  for (size_t member = 0; member < all.size(); ++member) {
    const int rank = layout.ranks[member];
    if (!all[member].has_gpu) no_gpu.push_back(rank);
    if (!all[member].has_nccl) no_nccl.push_back(rank);
    if (!all[member].has_gpu_aware_mpi) no_mpi.push_back(rank);
    if (all[member].wanted != wanted) dissenters.push_back(rank);
    cards.emplace(hosts[rank], all[member].card);
  }
  choice.all_have_nccl = no_nccl.empty();
  choice.all_have_mpi_threads =
      std::all_of(all.begin(), all.end(), [](const auto& each) { return each.has_mpi_threads; });

  const std::string setting =
      std::string("HPCDL_GPU_ROUTE is ") + kGpuRouteNames[static_cast<size_t>(wanted)];
  const std::string hint = "; `hpcdl info` there says why";
  if (!no_gpu.empty()) {
    choice.objection = ranks_text(no_gpu) +
                       " called join() before using a GPU; call join(device) with the GPU's index";
  } else if (!dissenters.empty()) {
    choice.objection = setting + " on rank " + std::to_string(layout.ranks[0]) + ", but not on " +
                       ranks_text(dissenters);
  } else if (wanted == GpuRoute::Nccl && !no_nccl.empty()) {
    choice.objection = setting + ", but " + ranks_text(no_nccl) + " found no NCCL or RCCL" + hint;
  } else if (wanted == GpuRoute::Mpi && !no_mpi.empty() && layout.size() > 1) {
    choice.objection = setting + ", but no GPU-aware MPI started " + ranks_text(no_mpi) + hint;
  } else if (layout.size() == 1) {
    choice.route = GpuRoute::OneRank;
  } else if (wanted != GpuRoute::Auto) {
    choice.route = wanted;
  } else if (no_mpi.empty() && all[0].prefers_mpi) {
    choice.route = GpuRoute::Mpi;
  } else if (no_nccl.empty() && cards.size() == all.size()) {  // NCCL refuses to share a GPU
    choice.route = GpuRoute::Nccl;
  } else if (no_mpi.empty()) {
    choice.route = GpuRoute::Mpi;
  }
  return choice;
}

}  // namespace hpcdl
