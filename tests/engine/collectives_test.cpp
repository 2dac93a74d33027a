// Each collective's result, on every arrangement of ranks.
#include "cluster.h"

namespace hpcdl::testing {

// Empty, fewer than the ranks, past a chunk, and past the size that is reduced unsharded.
constexpr size_t kCounts[] = {0, 1, 7, 65, 1030};
constexpr size_t kPastDoubling = 17001;

void check_allreduce(Rank& me, size_t count) {
  const Values sum = sum_of(me.world->ranks(), count);
  CHECK(me.run({Kind::Allreduce, values_of(me.rank, count)}) == sum);

  Call in_place(Kind::Allreduce, values_of(me.rank, count));
  in_place.tensor().output = reinterpret_cast<char*>(in_place.input.data());
  me.engine.submit(me.world, in_place.operation, Urgency::Prompt).wait();
  CHECK(in_place.input == sum);
}

void check_reducescatter(Rank& me, size_t rows) {
  Call call(Kind::Reducescatter, values_of(me.rank, rows * 3));
  call.tensor().shape = {static_cast<int64_t>(rows), 3};
  const auto first_row = [&](size_t rank) {
    return rows / me.size * rank + std::min(rank, rows % me.size);
  };
  const size_t start = first_row(me.rank) * 3, count = first_row(me.rank + 1) * 3 - start;
  Values expected = slice_of(sum_of(me.world->ranks(), rows * 3), start, count);
  expected.resize(rows * 3, -1);  // nothing is written past the rank's share
  CHECK(me.run(std::move(call)) == expected);
}

void check_allgather(Rank& me, size_t count) {
  const auto part_of = [&](int rank) { return values_of(rank, count * ((rank + 2) % 3)); };
  Values expected;
  for (int rank = 0; rank < me.size; ++rank) {
    const Values part = part_of(rank);
    expected.insert(expected.end(), part.begin(), part.end());
  }
  CHECK(me.run({Kind::Allgather, part_of(me.rank)}) == expected);
}

void check_broadcast(Rank& me, size_t count, int root) {
  CHECK(me.run(with_peer({Kind::Broadcast, values_of(me.rank, count)}, root)) ==
        values_of(root, count));
}

void check_alltoall(Rank& me, size_t count) {
  const auto part = [&](int from, int to) {
    return values_of(from, count * ((from + 2 * to) % 4), to);
  };
  Values sent, expected;
  std::vector<int64_t> splits, expected_splits;
  for (int peer = 0; peer < me.size; ++peer) {
    const Values out = part(me.rank, peer), in = part(peer, me.rank);
    sent.insert(sent.end(), out.begin(), out.end());
    expected.insert(expected.end(), in.begin(), in.end());
    splits.push_back(out.size());
    expected_splits.push_back(in.size());
  }
  Call call(Kind::Alltoall, sent);
  const OperationPtr operation = call.operation;
  operation->splits = splits;
  CHECK(me.run(std::move(call)) == expected);
  CHECK(operation->received_splits == expected_splits);
}

TEST(allreduce_sums) {
  run_on(all_topologies(), [](Rank& me) {
    for (const size_t count : kCounts) check_allreduce(me, count);
    check_allreduce(me, kPastDoubling);
  });
}

TEST(allreduce_applies_op_and_scales) {
  run_on(all_topologies(), [](Rank& me) {
    const auto reduced = [&](ReduceOp op, float mine, double prescale = 1, double postscale = 1) {
      Call call(Kind::Allreduce, Values(1100, mine));
      call.operation->op = op;
      call.operation->prescale = prescale;
      call.operation->postscale = postscale;
      const Values result = me.run(std::move(call));
      CHECK(result == Values(1100, result[0]));
      return result[0];
    };
    CHECK(reduced(ReduceOp::Min, 5 - me.rank) == 6 - me.size);
    CHECK(reduced(ReduceOp::Max, me.rank - 20) == me.size - 21);
    CHECK(reduced(ReduceOp::Product, 4, 0.5, 3) == 3 << me.size);
    CHECK(std::abs(reduced(ReduceOp::Average, me.rank, 4, 0.5) - (me.size - 1)) < 1e-5);
  });
}

TEST(narrow_types_accumulate_in_wider_ones) {
  run_on(all_topologies(), [](Rank& me) {
    const auto average_is_exact = [&](DType dtype, uint16_t bits) {
      std::vector<uint16_t> data(5001, bits);
      Call call(Kind::Allreduce);
      call.operation->op = ReduceOp::Average;
      call.tensor().dtype = dtype;
      call.tensor().shape = {5001};
      call.tensor().input = call.tensor().output = reinterpret_cast<char*>(data.data());
      me.run(std::move(call));
      return data == std::vector<uint16_t>(5001, bits);
    };
    CHECK(average_is_exact(DType::Int16, INT16_MAX));
    CHECK(average_is_exact(DType::Float16, 0x7bff));  // the largest finite half
  });
}

TEST(adasum_adds_orthogonal_inputs_and_averages_equal_ones) {
  run_on(all_topologies(), [](Rank& me) {
    const auto adasum = [&](Values mine) {
      Call call(Kind::Allreduce, std::move(mine));
      call.operation->op = ReduceOp::Adasum;
      return me.run(std::move(call));
    };
    Values own_stripe(1030);
    for (size_t at = me.rank; at < own_stripe.size(); at += me.size) own_stripe[at] = 1;
    CHECK(adasum(own_stripe) == Values(1030, 1));
    for (const size_t count : kCounts) CHECK(adasum(values_of(0, count)) == values_of(0, count));
  });
}

TEST(all_ranks_end_with_the_same_bits) {
  run_on(all_topologies(), [](Rank& me) {
    for (const size_t count : {size_t{100}, kPastDoubling}) {
      Values inexact = values_of(me.rank, count);
      for (float& value : inexact) value /= 3 + me.rank;
      const Values mine = me.run({Kind::Allreduce, inexact});
      CHECK(me.run(with_peer({Kind::Broadcast, mine}, 0)) == mine);
    }
  });
}

TEST(reducescatter_hands_out_rows) {
  run_on(all_topologies(), [](Rank& me) {
    for (const size_t count : kCounts) check_reducescatter(me, count);
  });
}

TEST(allgather_concatenates_uneven_parts) {
  run_on(all_topologies(), [](Rank& me) {
    for (const size_t count : kCounts) check_allgather(me, count);
  });
}

TEST(broadcast_works_from_every_root) {
  run_on(all_topologies(), [](Rank& me) {
    for (int root = 0; root < me.size; ++root) check_broadcast(me, 130, root);
    for (const size_t count : kCounts) check_broadcast(me, count, me.size - 1);
  });
}

TEST(alltoall_follows_the_splits) {
  run_on(all_topologies(), [](Rank& me) {
    for (const size_t count : kCounts) check_alltoall(me, count);
  });
}

TEST(barrier_holds_everyone_until_the_last_arrives) {
  for (const Topology& topology : all_topologies()) {
    std::atomic<int> arrivals{0};
    Cluster(topology).run([&](Rank& me) {
      for (int round = 1; round <= 5; ++round) {
        ++arrivals;
        me.barrier();
        CHECK(arrivals >= round * me.size);
      }
    });
  }
}

TEST(tensors_longer_than_a_window_or_a_ring_pass) {
  run_on({{{0, 0, 1}, NetworkStyle::Callback, 64 << 10}}, [](Rank& me) {
    const size_t count = kWindowBytes / sizeof(float) + 1001;
    check_allreduce(me, count);
    check_reducescatter(me, count / 2);
    check_allgather(me, count / 2);
    check_broadcast(me, count, 1);
    check_alltoall(me, count / 4);
  });
}

TEST(pipelines_and_chains_pass_every_piece) {
  constexpr NetworkStyle kPolled = NetworkStyle::Polled;
  run_on({{{0, 0, 1, 1, 2, 2}, kPolled, 64 << 10},
          {{0, 1, 1, 2, 0, 3, 3, 1, 2}, NetworkStyle::Callback, 64 << 10},
          {{0, 1, 2, 3, 4}, kPolled}},
         [](Rank& me) {
           check_allreduce(me, 300'001);
           check_reducescatter(me, 100'001);
           check_allgather(me, me.size == 5 ? 140'001 : 20'001);
           for (const int root : {1, 4, me.size - 2}) check_broadcast(me, 100'001, root);
         });
}

TEST(large_blocks_are_read_from_the_peers_of_a_node) {
  run_on({{{0, 0}}, {{0, 0, 0}}, {{0, 0, 0, 0, 0}}}, [](Rank& me) {
    check_allgather(me, 20'001);
    check_alltoall(me, 20'001);
  });
}

TEST(a_large_broadcast_leaves_each_node_once) {
  run_on({{{0, 1, 2, 3, 4}}}, [](Rank& me) {
    const Router& router = me.engine.context()->router;
    check_broadcast(me, 1 << 18, 2);
    CHECK(router.network_bytes() < 1.01 * (1 << 20));
  });
}

TEST(a_blocking_call_between_nodes_needs_only_its_round) {
  run_on({{{0, 1}, NetworkStyle::Polled}, {{0, 1, 2, 0}, NetworkStyle::Polled}}, [](Rank& me) {
    const Counters& counters = me.engine.context()->counters;
    for (const Kind kind :
         {Kind::Allreduce, Kind::Allgather, Kind::Broadcast, Kind::Alltoall, Kind::Reducescatter}) {
      me.run({kind, values_of(me.rank, me.size == 2 ? 16 << 10 : 256)});
    }
    CHECK(counters.passes == 0);
  });
}

TEST(a_group_runs_in_one_pass) {
  run_on(all_topologies(), [](Rank& me) {
    std::vector<Call> parts;
    const auto group = std::make_shared<Operation>();
    group->kind = Kind::Allreduce;
    for (const size_t count : kCounts) {
      parts.emplace_back(Kind::Allreduce, values_of(me.rank, count));
      group->tensors.push_back(std::move(parts.back().tensor()));
    }
    me.engine.submit(me.world, group, Urgency::Blocking).wait();
    for (const Call& part : parts)
      CHECK(part.output == sum_of(me.world->ranks(), part.input.size()));
    CHECK(me.engine.context()->counters.passes == 1);
  });
}

}  // namespace hpcdl::testing
