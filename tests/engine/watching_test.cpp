// Stall reports, and the timeline's collecting.
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "cluster.h"

namespace hpcdl::testing {
namespace {

struct LargeJob {
  LargeJob() : everyone(8000) {
    std::iota(everyone.begin(), everyone.end(), 0);
    for (const int rank : everyone) hosts.push_back("node" + std::to_string(rank / 8));
  }
  std::vector<int> everyone;
  std::vector<std::string> hosts;
};

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

TEST(a_report_on_thousands_of_ranks_is_short) {
  const LargeJob job;
  std::map<int, RankStatus> answers;
  for (const int rank : job.everyone) {
    const std::string own = std::to_string(rank);
    answers[rank] = rank % 2 ? RankStatus{Verdict::Slow, "", {"asleep", "loading\n"}, "r", {}}
                             : RankStatus{Verdict::Diverged, own, {"asleep", own}, "r", {}};
  }
  const StallReport report = report_stall(0, job.everyone, answers, job.hosts);
  CHECK_CONTAINS(report.findings,
                 "29, 31 and 3984 more on node0, node1, node2, node3, ... did not call it (slow); "
                 "rank 2 on node0 did not call it, but 2 (diverged);");
  CHECK_CONTAINS(report.findings, "; 3994 more did not call it");
  CHECK(report.root_cause == 1 && occurrences(report.details, "loading") == 1);
  CHECK(report.findings.size() + report.details.size() < 1500);
}

TEST(few_ranks_report_that_rank_0_is_stopped) {
  const LargeJob job;
  std::vector<int> reporters;
  for (const int asker : {1, 2, 3, 7, 8, 16, 24, 32, 7992}) {
    std::map<int, RankStatus> answers;
    answers[asker].neighbours = {0};
    const StallReport report = report_stall(asker, job.everyone, answers, job.hosts);
    CHECK(report.root_cause == 0 &&
          report.findings.rfind("rank 0 on node0 did not answer", 0) == 0);
    if (!report.is_left_to_others) reporters.push_back(asker);
  }
  CHECK(reporters == std::vector<int>{1, 2, 8, 16});
}

TEST(a_stall_tells_the_slow_the_diverged_and_the_held_up_apart) {
  Topology topology{{0, 0, 1, 1, 2, 2, 2}};
  topology.stall_limits.shutdown = std::chrono::seconds(1);
  Latch others_wait(5), failed;
  Cluster(topology).run([&](Rank& me) {
    if (me.rank == 6) return failed.wait();
    Call call = me.rank == 4   ? Call(Kind::Barrier)
                : me.rank == 5 ? with_peer({Kind::Receive, {0}}, 6)
                               : Call(Kind::Allreduce, {1}, "loss");
    call.operation->on_done = [](Operation&) {};
    if (me.rank == 0) others_wait.wait();
    const Call started = me.start(std::move(call));
    others_wait.signal();
    const Failure failure = THROWN(Failure, started.result());
    failed.signal();
    CHECK(failure.type == Failure::Type::Stalled && failure.root_cause == 6);
    CHECK_CONTAINS(failure.what(), "rank 6 on node2 did not call it (slow)");
    if (occurrences(failure.what(), "s for allreduce") == 0) return;  // another asked first
    CHECK_CONTAINS(failure.what(), "rank 4 on node2 did not call it, but barrier (diverged)");
    CHECK_CONTAINS(failure.what(), "but recv from rank 6 with tag 0 (held up)");
  });
}

TEST(a_clock_offset_narrows_and_follows_a_jump) {
  ClockOffset offset;
  offset.learn(1000, 51'010, 9000);
  offset.learn(10'000, 67'990, 18'000);
  CHECK(offset.value() == 50'000);
  offset.learn(20'000, 90'050, 20'100);
  CHECK(offset.value() == 70'000);
  offset.learn(30'000, 30'090, 30'100);
  CHECK(offset.value() == 0);
}

TEST(the_timeline_has_every_rank_while_it_starts_and_stops_under_load) {
  char path[] = "/tmp/hpcdl-timeline-XXXXXX";
  close(mkstemp(path));
  Cluster({{0, 0, 1, 1, 2}}).run([&](Rank& me) {
    Timeline& timeline = me.engine.context()->timeline;
    for (int step = 0; step < 30; ++step) {
      const Call background = me.start({Kind::Allreduce, {1}, "background"});
      if (me.rank == 0 && step % 10 == 0) timeline.start({path, false, "MPI"});
      me.run({Kind::Allgather, {1}});
      if (me.rank == 0 && step % 10 == 9) {
        timeline.stop();
        std::string text;
        std::getline(std::ifstream(path), text, '\0');
        CHECK(occurrences(text, "\"NEGOTIATE_ALLGATHER") == 10);
        CHECK(occurrences(text, "\"ph\":\"X\"") == 5 * occurrences(text, "NEGOTIATE_"));
      }
      background.result();
    }
  });
  unlink(path);
}

}  // namespace hpcdl::testing
