#include "health/stalls/stall_report.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "common/text.h"

namespace hpcdl {
namespace {

constexpr size_t kHostsNamed = 4;
constexpr size_t kSpansNamed = 16;
constexpr size_t kFindingsShown = 6;
constexpr size_t kStacksShown = 4;

using Answers = std::map<int, RankStatus>;

// Ranks with one verdict and one text.
struct Group {
  Verdict verdict;
  std::string text;
  std::vector<int> ranks;
};

// By verdict, and then the largest first.
template <class TextOf>
std::vector<Group> grouped(const std::vector<int>& ranks, const Answers& answers, TextOf text_of) {
  std::map<std::pair<Verdict, std::string>, std::vector<int>> alike;
  for (const int rank : ranks) {
    const RankStatus& answer = answers.at(rank);
    alike[{answer.verdict, text_of(answer)}].push_back(rank);
  }
  std::vector<Group> groups;
  for (const auto& [key, members] : alike) groups.push_back({key.first, key.second, members});
  std::sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
    return std::make_tuple(a.verdict, b.ranks.size(), a.ranks[0]) <
           std::make_tuple(b.verdict, a.ranks.size(), b.ranks[0]);
  });
  return groups;
}

std::string ranks_and_hosts(const std::vector<int>& ranks, const std::vector<std::string>& hosts) {
  std::vector<int> named;
  size_t spans = 0;
  for (const int rank : ranks) {
    if ((named.empty() || rank != named.back() + 1) && ++spans > kSpansNamed) break;
    named.push_back(rank);
  }
  std::string text = ranks_text(named);
  if (named.size() < ranks.size()) {
    text += " and " + std::to_string(ranks.size() - named.size()) + " more";
  }
  std::set<std::string> seen;
  for (const int rank : ranks) {
    if (!seen.insert(hosts[rank]).second) continue;
    if (seen.size() > kHostsNamed) return text + ", ...";
    text += (seen.size() == 1 ? " on " : ", ") + hosts[rank];
  }
  return text;
}

std::string finding_of(const RankStatus& answer) {
  if (answer.verdict == Verdict::Stopped) return "did not answer (stopped, or cut off)";
  if (answer.verdict == Verdict::Unreachable) return "cannot be asked (behind a silent rank)";
  return "did not call it" + (answer.waits_for.empty() ? "" : ", but " + answer.waits_for) +
         (answer.verdict == Verdict::Slow       ? " (slow)"
          : answer.verdict == Verdict::Diverged ? " (diverged)"
                                                : " (held up)");
}

size_t ranks_beyond(const std::vector<Group>& groups, size_t shown) {
  size_t count = 0;
  for (size_t index = shown; index < groups.size(); ++index) count += groups[index].ranks.size();
  return count;
}

// A rank that is stopped relays nothing, so only a silent neighbour of one that spoke is surely
// at fault. Returns the ranks that the report is about.
std::set<int> judge_the_silent(const std::vector<int>& needed, Answers& answers) {
  std::set<int> stopped, concerned(needed.begin(), needed.end());
  for (const auto& entry : answers) {
    for (const int neighbour : entry.second.neighbours) {
      if (!answers.count(neighbour)) stopped.insert(neighbour);
    }
  }
  bool some_are_hidden = false;
  for (const int rank : needed) {
    if (answers.count(rank)) continue;
    const bool is_hidden = !stopped.empty() && !stopped.count(rank);
    answers[rank].verdict = is_hidden ? Verdict::Unreachable : Verdict::Stopped;
    some_are_hidden |= is_hidden;
  }
  if (!some_are_hidden) return concerned;
  for (const int rank : stopped) {
    answers[rank].verdict = Verdict::Stopped;
    concerned.insert(rank);
  }
  return concerned;
}

std::string findings_text(const std::vector<Group>& groups, const std::vector<std::string>& hosts) {
  if (groups.empty()) return "all ranks have called it, but its data has not all arrived";
  std::string text;
  for (size_t index = 0; index < std::min(groups.size(), kFindingsShown); ++index) {
    const Group& group = groups[index];
    text += (index > 0 ? "; " : "") + ranks_and_hosts(group.ranks, hosts) + " " + group.text;
  }
  if (const size_t rest = ranks_beyond(groups, kFindingsShown)) {
    text += "; " + std::to_string(rest) + " more did not call it";
  }
  return text;
}

std::string stacks_text(std::vector<int> ranks, const Answers& answers,
                        const std::vector<std::string>& hosts) {
  const auto is_unknown = [&](int rank) { return answers.at(rank).recent_operations.empty(); };
  ranks.erase(std::remove_if(ranks.begin(), ranks.end(), is_unknown), ranks.end());
  const std::vector<Group> groups =
      grouped(ranks, answers, [](const auto& answer) { return answer.trace.stack; });
  std::string text;
  for (size_t index = 0; index < std::min(groups.size(), kStacksShown); ++index) {
    const Group& group = groups[index];
    const RankStatus& first = answers.at(group.ranks[0]);
    if (!group.text.empty()) {
      text += "hpcdl:   " + ranks_and_hosts(group.ranks, hosts) +
              (group.ranks.size() == 1 ? " is" : " are") + " here (" + first.trace.activity +
              "), most recent call last:\n";
    }
    std::istringstream stack(group.text);
    for (std::string line; std::getline(stack, line);) text += "hpcdl:     " + line + "\n";
    text += "hpcdl:   " + first.recent_operations + "\n";
  }
  if (const size_t rest = ranks_beyond(groups, kStacksShown)) {
    text += "hpcdl:   " + std::to_string(rest) + " more elsewhere\n";
  }
  return text;
}

// A stopped rank 0 cuts a job into as many partitions as it has hosts, and each one asks.
bool enough_report_before(int asker, const Answers& answers,
                          const std::vector<std::string>& hosts) {
  std::set<std::string> partitions;
  int on_my_host = 0;
  for (auto entry = answers.begin(); entry->first < asker; ++entry) {
    if (entry->second.verdict != Verdict::Unreachable) continue;
    partitions.insert(hosts[entry->first]);
    on_my_host += hosts[entry->first] == hosts[asker];
  }
  return on_my_host >= 2 || partitions.size() >= 3;
}

}  // namespace

StallReport report_stall(int asker, const std::vector<int>& needed, Answers answers,
                         const std::vector<std::string>& hosts) {
  std::vector<int> missing;
  size_t arrived = 1;
  for (const int rank : judge_the_silent(needed, answers)) {
    if (rank == asker) continue;
    answers.at(rank).verdict == Verdict::Arrived ? void(++arrived) : missing.push_back(rank);
  }
  const std::vector<Group> groups = grouped(missing, answers, finding_of);
  int root_cause = groups.empty() ? asker : groups[0].ranks[0];

  // Of two sides that wait for each other, either may be wrong. The smaller is likelier to be.
  const bool has_diverged = !groups.empty() && groups[0].verdict == Verdict::Diverged;
  if (has_diverged && arrived < groups[0].ranks.size()) root_cause = asker;
  std::string details = stacks_text(missing, answers, hosts);
  if (has_diverged || groups.empty()) details += stacks_text({asker}, answers, hosts);
  return {findings_text(groups, hosts), details, root_cause,
          enough_report_before(asker, answers, hosts)};
}

}  // namespace hpcdl
