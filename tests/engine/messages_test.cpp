// Send and receive.
#include "cluster.h"

namespace hpcdl::testing {

TEST(messages_keep_their_order_within_a_tag_only) {
  run_on(four_rank_topologies(), [](Rank& me) {
    const auto message = [](int from, int to, int tag, int number) {
      return values_of(from, number * 700, to * 10 + tag);
    };
    std::vector<Call> sends;
    for (int peer = 0; peer < me.size; ++peer) {
      for (int index = 0; index < 6 && peer != me.rank; ++index) {
        sends.push_back(me.start(with_peer(
            {Kind::Send, message(me.rank, peer, index % 2, index / 2)}, peer, index % 2)));
      }
    }
    in_threads(me.size, [&](int peer) {
      for (const int tag : {1, 0}) {
        for (int number = 0; number < 3 && peer != me.rank; ++number) {
          CHECK(me.run(with_peer({Kind::Receive, Values(number * 700)}, peer, tag)) ==
                message(peer, me.rank, tag, number));
        }
      }
    });
    for (const Call& send : sends) send.result();
  });
}

TEST(long_messages_share_the_way_with_collectives) {
  run_on(four_rank_topologies(), [](Rank& me) {
    constexpr size_t kCount = 150000;  // more than a ring holds
    const int next = (me.rank + 1) % 4, previous = (me.rank + 3) % 4;
    const Call send = me.start(with_peer({Kind::Send, values_of(me.rank, kCount)}, next));
    const Call receive = me.start(with_peer({Kind::Receive, Values(kCount)}, previous));
    for (int step = 0; step < 10; ++step) {
      CHECK(me.run({Kind::Alltoall, Values(4, me.rank)}) == Values{0, 1, 2, 3});
    }
    CHECK(receive.result() == values_of(previous, kCount));
    send.result();
  });
}

TEST(messages_stay_within_their_process_set) {
  run_on({{{0, 0}}, {{0, 1}}}, [](Rank& me) {
    const ProcessSet twin = me.engine.add_set({0, 1});
    if (me.rank == 0) {
      const Call first = me.start(with_peer({Kind::Send, {1}}, 1));
      me.run(with_peer({Kind::Send, {2}}, 1), twin);
      first.result();
    } else {
      CHECK(me.run(with_peer({Kind::Receive, {0}}, 0), twin) == Values{2});
      CHECK(me.run(with_peer({Kind::Receive, {0}}, 0)) == Values{1});
    }
  });
}

TEST(both_ends_see_a_mismatched_message) {
  run_on({{{0, 0}}, {{0, 1}}}, [](Rank& me) {
    const Kind kind = me.rank == 0 ? Kind::Send : Kind::Receive;
    const Failure failure =
        THROWN(Failure, me.run(with_peer({kind, Values(2 + me.rank)}, 1 - me.rank)));
    CHECK(failure.type == Failure::Type::Mismatch);
    CHECK_CONTAINS(failure.what(), "rank 0 gave 2 x float32");
    CHECK_CONTAINS(failure.what(), "rank 1 gave 3 x float32");
    const Values next = me.run(with_peer({kind, {7.0f - me.rank}}, 1 - me.rank));
    if (me.rank == 1) CHECK(next == Values{7});
  });
}

TEST(receives_from_any_rank_keep_each_senders_order) {
  run_on(four_rank_topologies(), [](Rank& me) {
    constexpr int kEach = 30;
    std::vector<Call> sends;
    for (int number = 0; number < kEach; ++number) {
      for (int peer = 0; peer < me.size; ++peer) {
        if (peer == me.rank) continue;
        const Values message{static_cast<float>(me.rank), static_cast<float>(number)};
        sends.push_back(me.start(with_peer({Kind::Send, message}, peer, 5)));
      }
    }
    // Requests for a given rank cross its offers, and wait behind receives from any.
    std::vector<int> next(me.size);
    for (int left = kEach * (me.size - 1); left > 0;) {
      std::vector<Call> receives;
      const int named = (me.rank + 1 + left % 3) % me.size;
      for (int index = 0; index < std::min(left, 3); ++index) {
        const bool is_named = index == left % 4 && next[named] + 3 <= kEach;
        receives.push_back(
            me.start(with_peer({Kind::Receive, Values(2)}, is_named ? named : kAnyRank, 5)));
      }
      for (const Call& receive : receives) {
        const Values got = receive.result();
        const int sender = receive.operation->current_peer();
        CHECK(got == Values{static_cast<float>(sender), static_cast<float>(next[sender]++)});
        --left;
      }
    }
    for (const Call& send : sends) send.result();
  });
}

TEST(a_receive_from_any_rank_fails_once_all_have_left) {
  run_on(four_rank_topologies(), [](Rank& me) {
    if (me.rank == 3) {
      while (!me.engine.context()->membership->has_left(1)) std::this_thread::yield();
      me.run(with_peer({Kind::Send, {3}}, 0));
    }
    if (me.rank > 0) return me.engine.shutdown();
    CHECK(me.run(with_peer({Kind::Receive, {0}}, kAnyRank)) == Values{3});
    const Failure failure = THROWN(Failure, me.run(with_peer({Kind::Receive, {0}}, kAnyRank)));
    CHECK_CONTAINS(failure.what(), "recv from any rank with tag 0 failed because rank 1");
  });
}

}  // namespace hpcdl::testing
