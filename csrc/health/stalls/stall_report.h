// Turns the answers to a status query into a report, whose length does not grow with the job.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace hpcdl {

// Where a rank's program is.
struct StackTrace {
  std::string activity;  // such as "asleep"
  std::string stack;     // whole lines, outermost first; empty if unknown
};

// In the order of a report: the likeliest cause first.
enum class Verdict : uint8_t { Stopped, Slow, Diverged, HeldUp, Unreachable, Arrived };

struct RankStatus {
  Verdict verdict = Verdict::Slow;
  std::string waits_for;  // the label of another operation that is pending there, if any
  StackTrace trace;
  std::string recent_operations;
  std::vector<int> neighbours;  // on the side channel
};

struct StallReport {
  std::string findings;  // part of one line
  std::string details;   // whole lines
  int root_cause;
  bool is_left_to_others;  // the asker is cut off from lower ranks, which report the same
};

// `answers` has the asker's own. `needed` is sorted.
StallReport report_stall(int asker, const std::vector<int>& needed,
                         std::map<int, RankStatus> answers, const std::vector<std::string>& hosts);

}  // namespace hpcdl
