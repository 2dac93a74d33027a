// The threads around GPU tensors, on the simulated device, in which host memory may pass for its
// own.
#include "cluster.h"

extern "C" long number(const char* name, long change);

namespace hpcdl::testing {

void give_gpu(const Rank& me, GpuRoute route) {
  number("all memory is on the device", 1);
  GpuOptions options;
  options.runtime.reset(hpcdl_device_runtime());
  options.runtime->set_device(options.index = me.rank);
  options.wanted_route = route;
  options.nccl = std::make_shared<nccl::Library>(SIMULATED_GPU);
  options.window_bytes = 1024;
  me.engine.context()->use_gpu(std::move(options));
}

Call start_on_gpu(const Rank& me, size_t count, const ProcessSet& set, Kind kind = Kind::Allreduce,
                  int peer = 0) {
  Call call(kind, values_of(me.rank, count));
  call.operation->peer = peer;
  call.tensor().device = {DeviceType::Cuda, me.rank};
  call.operation->gpu.emplace();
  return me.start(std::move(call), Urgency::Prompt, set);
}

Values result_on_gpu(const Call& call) {
  call.handle.wait();
  while (!call.operation->gpu->finished->has_happened()) std::this_thread::yield();
  return call.output;
}

TEST(gpu_tensors_on_overlapping_sets) {
  for (const GpuRoute route : {GpuRoute::Staged, GpuRoute::Nccl}) {
    run_on({{{0, 0, 1}}}, [&](Rank& me) {
      give_gpu(me, route);
      std::vector<ProcessSet> sets{me.world};
      for (const std::vector<int>& ranks : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
        if (ranks[0] == me.rank || ranks[1] == me.rank) sets.push_back(me.engine.add_set(ranks));
      }
      for (size_t step = 0; step < 30; ++step) {
        std::rotate(sets.begin(), sets.begin() + me.rank, sets.end());
        std::vector<Call> calls;
        for (const ProcessSet& set : sets) calls.push_back(start_on_gpu(me, step * 20, set));
        for (size_t at = 0; at < sets.size(); ++at) {
          CHECK(result_on_gpu(calls[at]) == sum_of(sets[at]->ranks(), step * 20));
        }
      }
      me.engine.shutdown();  // while rank 0 still relays
    });
  }
}

TEST(gpu_messages_pass_around_a_ring_beside_collectives) {
  for (const GpuRoute route : {GpuRoute::Staged, GpuRoute::Nccl}) {
    run_on({{{0, 0, 1}}}, [&](Rank& me) {
      give_gpu(me, route);
      const int next = (me.rank + 1) % 3, previous = (me.rank + 2) % 3;
      for (size_t count = 1; count < 600; count += 50) {
        const Call sum = start_on_gpu(me, count, me.world);
        const Call sent = start_on_gpu(me, count, me.world, Kind::Send, next);
        const Call received = start_on_gpu(me, count, me.world, Kind::Receive, previous);
        CHECK(result_on_gpu(received) == values_of(previous, count));
        CHECK(result_on_gpu(sum) == sum_of(me.world->ranks(), count));
        result_on_gpu(sent);
      }
      me.engine.shutdown();
    });
  }
}

TEST(an_abort_ends_nccl_kernels_that_hang) {
  Latch launched(3);
  run_on({{{0, 0, 1}}}, [&](Rank& me) {
    give_gpu(me, GpuRoute::Nccl);
    result_on_gpu(start_on_gpu(me, 5, me.world));
    me.barrier();
    number("nccl hangs", 1);
    const Call call = start_on_gpu(me, 5, me.world);
    call.handle.wait();
    launched.signal();
    launched.wait();
    if (me.rank == 1) me.engine.abort("gave up");
    CHECK(result_on_gpu(call) == Values(5, -1));
    CHECK_CONTAINS(THROWN(Failure, me.barrier()).what(), "gave up");
  });
}

}  // namespace hpcdl::testing
