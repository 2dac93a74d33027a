// Which operations meet: names, orders, process sets, join and mismatches.
#include <numeric>
#include <random>

#include "cluster.h"

namespace hpcdl::testing {

std::vector<int> shuffled_numbers(int count, std::mt19937& random) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

std::string mismatch_from(Rank& me, Call call) {
  const Failure failure = THROWN(Failure, me.run(std::move(call)));
  CHECK(failure.type == Failure::Type::Mismatch);
  return failure.what();
}

TEST(names_match_in_any_order_from_several_threads) {
  run_on(all_topologies(), [](Rank& me) {
    in_threads(3, [&](int thread) {
      std::mt19937 random(me.rank * 3 + thread);
      // Names come back each step, and are more than the cache holds.
      for (int step = 0; step < 4; ++step) {
        std::map<int, Call> calls;
        for (const int index : shuffled_numbers(6, random)) {
          const int id = thread * 6 + index;
          Call call(index % 3 ? Kind::Allreduce : Kind::Broadcast,
                    values_of(me.rank, id * 13, step), std::to_string(id));
          if (index % 3 == 0) call.operation->peer = id % me.size;
          calls.emplace(id, me.start(std::move(call), Urgency::Prompt));
        }
        for (const int index : shuffled_numbers(6, random)) {
          const int id = thread * 6 + index;
          if (random() % 4 == 0) {
            while (!calls.at(id).handle.poll()) std::this_thread::yield();
          }
          CHECK(calls.at(id).result() ==
                sum_of(index % 3 ? me.world->ranks() : std::vector{id % me.size}, id * 13, step));
        }
      }
    });
  });
}

TEST(overlapping_sets_do_not_wait_for_each_other) {
  run_on(four_rank_topologies(), [](Rank& me) {
    std::vector<ProcessSet> sets{me.world};
    for (const std::vector<int>& ranks :
         {std::vector{0, 1}, {1, 2}, {0, 2}, {1, 2, 3}, {0, 1}, {3}}) {
      if (std::count(ranks.begin(), ranks.end(), me.rank)) sets.push_back(me.engine.add_set(ranks));
    }
    std::mt19937 random(me.rank);
    for (int step = 0; step < 20; ++step) {
      std::vector<Call> calls;
      const std::vector<int> order = shuffled_numbers(sets.size(), random);
      for (const int index : order) {
        calls.push_back(me.start({Kind::Allreduce, values_of(me.rank, 300, step)}, Urgency::Prompt,
                                 sets[index]));
      }
      for (const int at : shuffled_numbers(sets.size(), random)) {
        CHECK(calls[at].result() == sum_of(sets[order[at]]->ranks(), 300, step));
      }
    }
  });
}

TEST(a_set_can_be_removed_and_added_again) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (int step = 0; step < 5 && me.rank > 0; ++step) {
      const ProcessSet set = me.engine.add_set({1, 2, 3});
      const Call call = me.start({Kind::Allreduce, {1}}, Urgency::Prompt, set);
      me.engine.remove_set(set);
      CHECK(call.result() == Values{3});
      CHECK_CONTAINS(THROWN(std::invalid_argument, me.run({Kind::Barrier}, set)).what(), "removed");
    }
    me.barrier();
  });
}

TEST(a_repeated_operation_costs_only_its_cache_id) {
  run_on({{{0, 0}}}, [](Rank& me) {
    const auto& sent = me.engine.context()->counters.request_bytes;
    const std::string name(1000, 'n');
    me.run({Kind::Allreduce, {1}, name});
    const uint64_t first = sent;
    me.run({Kind::Allreduce, {1}, name});
    CHECK(first > 1000 && sent - first < 100);
  });
}

TEST(a_name_stays_taken_until_its_handle_is_waited_on) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const Call first = me.start({Kind::Allreduce, {1}, "x"});
    me.barrier();
    CHECK_CONTAINS(THROWN(std::invalid_argument, me.run({Kind::Allreduce, {1}, "x"})).what(),
                   "still pending");
    CHECK(first.result() == Values{4});
    CHECK(me.run({Kind::Allreduce, {2}, "x"}) == Values{8});
  });
}

TEST(a_mismatch_fails_on_all_ranks_and_the_engine_goes_on) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const bool odd_one = me.rank == 2;
    const Call bystander = me.start({Kind::Allreduce, {1}, "fine"}, Urgency::Prompt);
    CHECK_CONTAINS(mismatch_from(me, {Kind::Allreduce, Values(odd_one ? 3 : 2), "x"}),
                   "shapes for allreduce 'x': ranks 0-1, 3 gave (2,); rank 2 gave (3,)");
    CHECK(bystander.result() == Values{4});

    Call typed(Kind::Allgather, {1});
    if (odd_one) typed.tensor().dtype = DType::Int32;
    CHECK_CONTAINS(mismatch_from(me, std::move(typed)), "rank 2 gave int32");
    CHECK_CONTAINS(mismatch_from(me, with_peer({Kind::Broadcast, {1}}, odd_one)), "root ranks");
    CHECK_CONTAINS(mismatch_from(me, {odd_one ? Kind::Allgather : Kind::Allreduce, {1}}),
                   "rank 2 gave allgather");
    CHECK(me.run({Kind::Allreduce, {1}, "x"}) == Values{4});
  });
}

TEST(joined_ranks_add_nothing_until_all_have_joined) {
  run_on(all_topologies(), [](Rank& me) {
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (int step = 0; step < me.rank; ++step) {
        const Call call = me.start({Kind::Allreduce, Values(100, 1)}, Urgency::Blocking);
        CHECK(call.result() == Values(100, me.size - 1 - step));
        CHECK(call.operation->joined_ranks == static_cast<size_t>(step + 1));
      }
      const Call join = me.start({Kind::Join}, Urgency::Blocking);
      join.result();
      CHECK(join.operation->last_joined == me.size - 1);
      CHECK(me.run({Kind::Allreduce, {1}}) == Values(1, me.size));
    }
  });
}

TEST(other_collectives_name_the_joined_ranks) {
  run_on(four_rank_topologies(), [](Rank& me) {
    if (me.rank != 1) {
      CHECK_CONTAINS(mismatch_from(me, {Kind::Allgather, {1}}), "rank 1 called join()");
      me.barrier();
    }
    me.run({Kind::Join});
  });
}

TEST(a_joined_rank_gives_each_op_its_identity) {
  run_on({{{0, 0}}}, [](Rank& me) {
    const auto reduced = [&](ReduceOp op) {
      Call call(Kind::Allreduce, {3, -3});
      call.operation->op = op;
      return me.run(std::move(call));
    };
    if (me.rank == 0) {
      CHECK(reduced(ReduceOp::Average) == Values{1.5, -1.5});
      CHECK(reduced(ReduceOp::Min) == Values{3, -3});
      CHECK(reduced(ReduceOp::Max) == Values{3, -3});
      CHECK(reduced(ReduceOp::Product) == Values{3, -3});
    }
    me.run({Kind::Join});
  });
}

TEST(a_wait_gives_way_to_a_peer_that_is_blocked_elsewhere) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const ProcessSet other = me.engine.add_set({0, 1, 2, 3});
    for (const ProcessSet& loss_set : {me.world, other}) {
      // Rank 0 skips the backward pass, so it offers its gradient only after the loss.
      if (me.rank == 0) {
        CHECK(me.run({Kind::Allreduce, {1}, "loss"}, loss_set) == Values{4});
        CHECK(me.run({Kind::Allreduce, {2}, "gradient"}) == Values{8});
        continue;
      }
      const Call gradient = me.start({Kind::Allreduce, {2}, "gradient"}, Urgency::Prompt);
      CHECK(!me.engine.wait_or_give_way({gradient.handle}));
      CHECK(me.run({Kind::Allreduce, {1}, "loss"}, loss_set) == Values{4});
      CHECK(gradient.result() == Values{8});
    }
  });
}

TEST(an_amended_input_counts_exactly_if_it_came_before_the_match) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const Values amended(20, 100);
    const std::string_view bytes(reinterpret_cast<const char*>(amended.data()),
                                 amended.size() * sizeof amended[0]);
    for (int trial = 0; trial < 50; ++trial) {
      if (trial == 0 && me.rank > 0) me.barrier();  // so the first is amended in time
      Call call(Kind::Allreduce, Values(amended.size(), 1), "vote");
      call.output = call.input;
      call.tensor().input = call.tensor().output = reinterpret_cast<char*>(call.output.data());
      const Call vote = me.start(std::move(call));
      const bool in_time = vote.handle.queue->amend(*vote.operation, bytes);
      if (trial == 0 && me.rank == 0) {
        CHECK(in_time);
        me.barrier();
      }
      const Values total = me.run({Kind::Allreduce, Values(1, in_time ? 100 : 1)});
      CHECK(vote.result() == Values(amended.size(), total[0]));
    }
  });
}

TEST(an_inline_payload_is_dropped_unless_all_propose_the_same_in_one_round) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (int turn = 0; turn < 40; ++turn) {
      std::vector<Call> calls;
      for (int step = 0; step < 3; ++step) {
        const int index = (step + (me.rank == turn % 4)) % 3;
        calls.push_back(
            me.start({Kind::Allreduce, values_of(me.rank, 2, index), std::to_string(index)}));
        std::this_thread::sleep_for(std::chrono::microseconds(turn * 20));
      }
      for (const Call& call : calls) {
        CHECK(call.result() == sum_of({0, 1, 2, 3}, 2, std::stoi(*call.operation->name)));
      }
    }
  });
}

TEST(notices_of_neighbouring_members_merge_into_one) {
  const auto list_of = [](std::vector<int> stuck) {
    std::string merged, next, both;
    for (const int member : stuck) {
      next.clear();
      put(next, ListHeader{});
      put_text(next, "");
      Request{7, {}, 0, 1, 0, 0, member}.write(next);
      if (!merged.empty()) merge_request_lists(merged, next, both);
      merged = merged.empty() ? next : both;
    }
    Reader reader(merged);
    reader.get<ListHeader>();
    reader.get_text();
    std::vector<std::pair<int, int>> runs;
    for (Request request; request.read(reader);)
      runs.emplace_back(request.first_stuck, request.ranks);
    return runs;
  };
  CHECK((list_of({0, 2, 5, 1, 6, 3}) == std::vector<std::pair<int, int>>{{0, 4}, {5, 2}}));
}

TEST(a_wait_does_not_give_way_to_a_peer_that_is_merely_slow) {
  run_on(four_rank_topologies(), [](Rank& me) {
    for (int slow = 0; slow < me.size; ++slow) {
      if (me.rank == slow) std::this_thread::sleep_for(std::chrono::milliseconds(40));
      const Call gradient = me.start({Kind::Allreduce, {2}, "gradient"}, Urgency::Prompt);
      CHECK(me.engine.wait_or_give_way({gradient.handle}));
      CHECK(gradient.result() == Values{8});
    }
  });
}

}  // namespace hpcdl::testing
