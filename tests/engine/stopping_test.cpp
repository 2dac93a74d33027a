// How a job ends. Calls free their tensors as failures pass, so a late write shows as well.
#include "cluster.h"

namespace hpcdl::testing {

// Keeps the world's queue and the message queue busy until the engine stops.
Failure work_until_stopped(Rank& me, std::atomic<int>& steps) {
  std::thread messenger([&] {
    THROWN(Failure, for (;;) me.run(with_peer(
                        {me.rank % 2 ? Kind::Send : Kind::Receive, Values(90000)}, me.rank ^ 1)));
  });
  const Failure failure = THROWN(
      Failure, for (;; ++steps) {
        const Kind kinds[] = {Kind::Allreduce, Kind::Alltoall, Kind::Allgather,
                              Kind::Reducescatter};
        for (const Kind kind : kinds) me.start({kind, Values(2000)}).result();
      });
  messenger.join();
  CHECK(failure.type == Failure::Type::Stopped);
  return failure;
}

void check_all_blame(Cluster& cluster, int root_cause, const std::string& event,
                     const std::function<void()>& stop) {
  std::atomic<int> steps{0};
  std::thread stopper([&] {
    while (steps < 4) std::this_thread::yield();
    stop();
  });
  cluster.run([&](Rank& me) {
    const Failure failure = work_until_stopped(me, steps);
    CHECK_CONTAINS(failure.what(), event);
    CHECK(failure.root_cause == root_cause);
    CHECK(THROWN(Failure, me.barrier()).root_cause == root_cause);
  });
  stopper.join();
}

TEST(shutdown_or_abort_amid_work_fails_everyone_with_its_cause) {
  for (const Topology& topology : four_rank_topologies()) {
    for (int root_cause = 0; root_cause < 4; ++root_cause) {
      Cluster cluster(topology);
      Engine& engine = cluster.engine(root_cause);
      check_all_blame(cluster, root_cause, "gave up", [&] {
        root_cause % 2 ? engine.abort("gave up") : engine.shutdown("gave up");
      });
    }
  }
}

TEST(a_transport_failure_amid_work_fails_everyone) {
  // Side by side, since each broken rank waits a second for news of a death.
  in_threads(8, [](int variant) {
    Cluster cluster({{0, 1, 1, 0}, variant % 2 ? NetworkStyle::Polled : NetworkStyle::Callback});
    cluster.network().break_after(1, variant * 7);
    std::atomic<int> steps{0};
    cluster.run([&](Rank& me) {
      const Failure failure = work_until_stopped(me, steps);
      CHECK_CONTAINS(failure.what(), "rank 1 on node1 lost its network: the cable was cut");
    });
  });
}

TEST(stopping_between_matching_and_data_fails_everyone) {
  for (const Topology& topology : four_rank_topologies()) {
    Engine* leaver = nullptr;
    Cluster cluster(topology, [&](int rank) {
      if (rank == 2) leaver->shutdown();
    });
    leaver = &cluster.engine(2);
    cluster.run([](Rank& me) {
      // Shared memory never refuses, so the leaver may see the operation through.
      CHECK(THROWN(Failure, me.run({Kind::Allreduce, Values(5000)}); me.barrier()).root_cause == 2);
    });
  }
}

TEST(a_dead_rank_is_named_even_to_those_who_do_not_need_it) {
  for (const Topology& topology : four_rank_topologies()) {
    Cluster cluster(topology);
    cluster.run([&](Rank& me) {
      if (me.rank == 3) return cluster.cut_side_channel(3);
      const Failure failure =
          THROWN(Failure, me.run(with_peer({Kind::Receive, {0}}, (me.rank + 1) % 3)));
      CHECK_CONTAINS(failure.what(), "died");
      CHECK(failure.root_cause == 3);
    });
  }
}

TEST(a_slower_peer_finishes_after_another_has_left) {
  for (const NetworkStyle style : {NetworkStyle::Callback, NetworkStyle::Polled}) {
    // The root serves ranks 1 and 2 and leaves, while rank 1 still waits to serve rank 3.
    Latch root_has_left;
    Cluster cluster({{0, 1, 2, 3}, style}, [&](int rank) {
      if (rank != 3) return;
      root_has_left.wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(150));  // lets rank 1 hear of it
    });
    cluster.run([&](Rank& me) {
      CHECK(me.run(with_peer({Kind::Broadcast, values_of(me.rank, 9)}, 0)) == values_of(0, 9));
      if (me.rank == 0) {
        me.engine.shutdown();
        root_has_left.signal();
      }
      CHECK_CONTAINS(THROWN(Failure, me.barrier()).what(), "rank 0 on node0 shut down");
    });
  }
}

TEST(ranks_may_leave_straight_after_their_last_operation) {
  for (int repeat = 0; repeat < 3; ++repeat) {
    run_on(all_topologies(), [](Rank& me) {
      CHECK(me.run({Kind::Allreduce, Values(1100, 1)}) == Values(1100, me.size));
      if ((me.rank ^ 1) < me.size)
        me.run(with_peer({me.rank % 2 ? Kind::Send : Kind::Receive, {1}}, me.rank ^ 1));
      me.engine.shutdown();
    });
  }
}

TEST(a_set_goes_on_after_an_outsider_has_left) {
  for (const Topology& topology : four_rank_topologies()) {
    Cluster cluster(topology);
    cluster.engine(0).shutdown();
    cluster.run([](Rank& me) {
      if (me.rank == 0) return;
      const ProcessSet rest = me.engine.add_set({1, 2, 3});
      for (int step = 0; step < 10; ++step)
        CHECK(me.run({Kind::Allreduce, {1}}, rest) == Values{3});
      me.engine.remove_set(rest);
      CHECK(THROWN(Failure, me.barrier()).root_cause == 0);
    });
  }
}

TEST(shutdown_fails_what_is_pending_and_calls_back) {
  static const std::atomic<bool> never{false};
  Cluster cluster({{0, 0}});
  cluster.run([](Rank& me) {
    if (me.rank == 1) return;
    std::atomic<int> failures{0};
    std::vector<Call> calls;
    for (const Kind kind : {Kind::Allreduce, Kind::Receive, Kind::Send, Kind::Broadcast}) {
      Call call = with_peer({kind, {1}}, 1);
      if (kind == Kind::Send) call.operation->inputs_ready = &never;
      call.operation->on_done = [&](Operation& operation) {
        failures += operation.failure.has_value();
      };
      calls.push_back(me.start(std::move(call), Urgency::Prompt));
    }
    me.engine.shutdown();
    CHECK(failures == 4);
    for (const Call& call : calls)
      CHECK_CONTAINS(THROWN(Failure, call.result()).what(), "shut down");
  });
}

TEST(an_interrupt_stops_the_whole_job) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const Call call = me.start({Kind::Allreduce, {1}, std::to_string(me.rank)});
    const Failure failure = THROWN(Failure, call.handle.wait([&] { return me.rank == 2; }));
    CHECK_CONTAINS(failure.what(), "was interrupted");
    CHECK(failure.root_cause == 2);
  });
}

TEST(callbacks_on_two_queues_may_both_stop_the_engine) {
  run_on({{{0}}}, [](Rank& me) {
    Latch both_called(2), both_returned(2);
    std::vector<Call> calls;
    const ProcessSet alone[] = {me.engine.add_set({0}), me.engine.add_set({0})};
    for (const ProcessSet& set : alone) {
      Call call(Kind::Barrier);
      call.operation->on_done = [&](Operation&) {
        both_called.signal();
        both_called.wait();
        me.engine.abort("gave up");
        both_returned.signal();
      };
      calls.push_back(me.start(std::move(call), Urgency::Prompt, set));
    }
    both_returned.wait();
    me.engine.shutdown();
    CHECK_CONTAINS(THROWN(Failure, me.barrier()).what(), "gave up");
  });
}

}  // namespace hpcdl::testing
