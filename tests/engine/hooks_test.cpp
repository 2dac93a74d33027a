// What front ends build on: urgency, completion callbacks, ready events and the observer.
#include "cluster.h"

namespace hpcdl::testing {

struct ManualEvent final : ReadyEvent {
  bool has_happened() override { return happened; }
  std::atomic<bool> happened{false};
};

TEST(operations_finish_though_nobody_waits) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (const Urgency urgency : {Urgency::Prompt, Urgency::Batched, Urgency::Batched}) {
      Latch called;
      Call call(Kind::Allreduce, {1}, "same name");
      call.operation->on_done = [&](Operation& operation) {
        CHECK(operation.done && !operation.failure);
        called.signal();
      };
      const Call started = me.start(std::move(call), urgency);
      called.wait();
      CHECK(started.output == Values{4});
    }
  });
}

TEST(operations_that_are_ready_together_share_a_pass) {
  run_on(four_rank_topologies(), [](Rank& me) {
    // Nothing overtakes an operation that is not ready, so the batch is whole however slow we are.
    const auto event = std::make_shared<ManualEvent>();
    std::vector<Call> calls;
    for (int index = 0; index < 20; ++index) {
      Call call(Kind::Allreduce, values_of(me.rank, 77, index));
      if (index == 0) call.tensor().ready = event;
      calls.push_back(me.start(std::move(call), Urgency::Batched));
    }
    event->happened = true;
    for (int index = 0; index < 20; ++index)
      CHECK(calls[index].result() == sum_of({0, 1, 2, 3}, 77, index));
    CHECK(me.engine.context()->counters.passes == 1);
  });
}

TEST(a_tensor_is_read_only_after_its_event) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const ProcessSet other = me.engine.add_set({0, 1, 2, 3});
    const auto event = std::make_shared<ManualEvent>();
    Call call(Kind::Allreduce, {-100});
    call.tensor().ready = event;
    Call started = me.start(std::move(call));
    const auto make_ready = [&] {
      started.input[0] = 1;
      event->happened = true;
    };
    if (me.rank != 3) make_ready();
    for (int round = 0; round < 5; ++round) {
      CHECK(!started.handle.poll());
      me.run({Kind::Barrier}, other);
    }
    if (me.rank == 3) make_ready();
    CHECK(started.result() == Values{4});
  });
}

TEST(a_callback_may_submit_but_not_wait) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (const Urgency urgency : {Urgency::Blocking, Urgency::Prompt}) {
      Latch submitted;
      std::optional<Call> second;
      Call first(Kind::Allreduce, {1});
      first.operation->on_done = [&](Operation&) {
        CHECK_CONTAINS(THROWN(std::runtime_error, me.barrier()).what(), "callback");
        second.emplace(me.start({Kind::Allreduce, {2}}));
        CHECK_CONTAINS(THROWN(std::runtime_error, second->result()).what(), "callback");
        submitted.signal();
      };
      CHECK(me.start(std::move(first), urgency).result() == Values{4});
      submitted.wait();
      CHECK(second->result() == Values{8});
    }
  });
}

TEST(the_observer_sees_each_phase_once_and_in_order) {
  using Phase = Observer::Phase;
  for (const Topology& topology : four_rank_topologies()) {
    std::mutex mutex;
    std::map<std::pair<int, std::string>, std::vector<Phase>> seen;
    Cluster(topology, [&](int rank, Phase phase, const Operation& operation) {
      const std::lock_guard lock(mutex);
      seen[{rank, operation.label()}].push_back(phase);
    }).run([](Rank& me) {
      const Call batched = me.start({Kind::Allreduce, {1}, "a"}, Urgency::Batched);
      const Call prompt = me.start({Kind::Allgather, {1}, "b"});
      me.run(with_peer({me.rank % 2 ? Kind::Send : Kind::Receive, {1}}, me.rank ^ 1));
      me.barrier();
      batched.result();
      prompt.result();
    });
    CHECK(seen.size() == 16);
    for (const auto& entry : seen) {
      CHECK(entry.second ==
            std::vector{Phase::Submitted, Phase::Matched, Phase::Started, Phase::Finished});
    }
  }
}

}  // namespace hpcdl::testing
