// What front ends build on: urgency, completion callbacks, and inputs that are ready late.
#include "cluster.h"

namespace hpcdl::testing {

TEST(operations_finish_though_nobody_waits) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (int turn = 0; turn < 3; ++turn) {
      Latch called;
      Call call(Kind::Allreduce, {1}, "same name");
      call.operation->on_done = [&](Operation& operation) {
        CHECK(operation.done && !operation.failure);
        called.signal();
      };
      const Call started = me.start(std::move(call));
      called.wait();
      CHECK(started.output == Values{4});
    }
  });
}

TEST(operations_that_are_ready_together_share_a_pass) {
  run_on(four_rank_topologies(), [](Rank& me) {
    // Nothing overtakes an operation that is not ready, so the batch is whole however slow we are.
    std::atomic<bool> ready{false};
    std::vector<Call> calls;
    for (int index = 0; index < 20; ++index) {
      Call call(Kind::Allreduce, values_of(me.rank, 77, index));
      if (index == 0) call.operation->inputs_ready = &ready;
      calls.push_back(me.start(std::move(call)));
    }
    ready = true;
    for (int index = 0; index < 20; ++index)
      CHECK(calls[index].result() == sum_of({0, 1, 2, 3}, 77, index));
    CHECK(me.engine.context()->counters.passes == 1);
  });
}

TEST(a_tensor_is_read_only_after_its_event) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const ProcessSet other = me.engine.add_set({0, 1, 2, 3});
    std::atomic<bool> ready{false};
    Call call(Kind::Allreduce, {-100});
    call.operation->inputs_ready = &ready;
    Call started = me.start(std::move(call));
    const auto make_ready = [&] {
      started.input[0] = 1;
      ready = true;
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

}  // namespace hpcdl::testing
