#include "engine/stall_watch.h"

#include <cstdio>
#include <utility>

#include "common/wire.h"
#include "engine/signature.h"
#include "engine/text.h"

namespace hpcdl {
namespace {

constexpr std::chrono::seconds kAnswerTime{1};
// Ranks that have waited equally long take turns, so that usually only the first one asks.
constexpr std::chrono::milliseconds kTurnTime{500};
constexpr size_t kLongestTurn = 20;
constexpr size_t kHostsNamed = 4;

enum class Line : uint8_t { Question, Answer };

std::string subject_of(const Operation& operation) {
  std::string subject;
  put(subject, operation.set_key);
  put_text(subject, match_key(operation, operation.ticket));
  return subject;
}

std::string whole_seconds(Clock::duration time) {
  return std::to_string(std::chrono::duration_cast<std::chrono::seconds>(time).count()) + " s";
}

}  // namespace

StallWatch::StallWatch(Membership& membership, int rank, const std::vector<std::string>& hosts,
                       StallLimits limits)
    : membership_(membership), rank_(rank), hosts_(hosts), limits_(limits) {
  membership_.pass_inquiries_to([this](std::string_view message) { hear(message); });
}

StallWatch::~StallWatch() { membership_.pass_inquiries_to(nullptr); }

void StallWatch::answer_with(Responder respond) {
  const std::lock_guard lock(responder_mutex_);
  respond_ = std::move(respond);
}

std::optional<std::string> StallWatch::watch(Inquiry& inquiry, const Operation& oldest,
                                             const std::vector<int>& ranks) {
  const auto now = Clock::now();
  const auto waited = now - oldest.submitted;
  const size_t position = std::lower_bound(ranks.begin(), ranks.end(), rank_) - ranks.begin();
  const auto turn = kTurnTime * std::min(position, kLongestTurn);
  const auto has_passed = [&](Clock::duration limit) {
    return limit != Clock::duration::zero() && waited >= limit + turn;
  };
  const bool is_fatal = has_passed(limits_.shutdown);
  if (!is_fatal && !has_passed(limits_.warning)) return std::nullopt;

  const bool is_message = oldest.kind == Kind::Send || oldest.kind == Kind::Receive;
  const std::string subject = is_message ? oldest.label() : subject_of(oldest);
  if (inquiry.number == 0 || inquiry.subject != subject) {
    {
      const std::lock_guard lock(mutex_);
      const auto asked = last_asked_.find(subject);
      if (!is_fatal && asked != last_asked_.end() && now - asked->second < limits_.warning + turn) {
        return std::nullopt;
      }
      answers_.erase(inquiry.number);
      inquiry = {++inquiries_, subject, now};
      answers_[inquiry.number];
      last_asked_[subject] = now;
    }
    ask(inquiry, oldest);
  }
  if (now - inquiry.asked < kAnswerTime) return std::nullopt;

  const std::string event = "waited " + whole_seconds(waited) + " for " + oldest.label() + ": " +
                            findings(inquiry, ranks);
  if (is_fatal) return event;
  const std::string ending = limits_.shutdown == Clock::duration::zero()
                                 ? "Set HPCDL_STALL_SHUTDOWN_SECONDS to end such a job."
                                 : "The job ends after " + whole_seconds(limits_.shutdown) + ".";
  std::fprintf(stderr, "hpcdl: rank %d has %s. %s\n", rank_, event.c_str(), ending.c_str());
  return std::nullopt;
}

void StallWatch::ask(Inquiry& inquiry, const Operation& operation) {
  std::string message;
  put(message, Line::Question);
  put(message, rank_);
  put(message, inquiry.number);
  put_text(message, inquiry.subject);
  put(message, operation.set_key);
  const bool is_message = operation.kind == Kind::Send || operation.kind == Kind::Receive;
  put_text(message, is_message ? "" : match_key(operation, operation.ticket));
  membership_.send_inquiry(message);
}

void StallWatch::hear(std::string_view message) {
  Reader reader(message);
  const auto line = reader.get<Line>();
  const int asker = reader.get<int>();
  const auto number = reader.get<uint64_t>();
  if (line == Line::Answer) {
    const std::lock_guard lock(mutex_);
    if (asker != rank_ || !answers_.count(number)) return;
    Answer& answer = answers_[number][reader.get<int>()];
    answer.has_submitted = reader.get<bool>();
    answer.waits_for = reader.get_text();
    return;
  }

  {
    const std::lock_guard lock(mutex_);
    last_asked_[std::string(reader.get_text())] = Clock::now();
  }
  const auto set_key = reader.get<uint64_t>();
  const std::lock_guard lock(responder_mutex_);
  const Answer answer = respond_ ? respond_(set_key, std::string(reader.get_text())) : Answer{};
  std::string reply;
  put(reply, Line::Answer);
  put(reply, asker);
  put(reply, number);
  put(reply, rank_);
  put(reply, answer.has_submitted);
  put_text(reply, answer.waits_for);
  membership_.send_inquiry(reply);
}

std::string StallWatch::findings(Inquiry& inquiry, const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  const auto answers = std::move(answers_.extract(std::exchange(inquiry.number, 0)).mapped());
  std::map<std::string, std::vector<int>> ranks_by_state;
  for (const int rank : ranks) {
    const auto found = answers.find(rank);
    if (rank == rank_ || (found != answers.end() && found->second.has_submitted)) continue;
    const std::string state = found == answers.end() ? "did not answer (stopped, or cut off)"
                              : found->second.waits_for.empty()
                                  ? "did not call it"
                                  : "did not call it, but " + found->second.waits_for;
    ranks_by_state[state].push_back(rank);
  }

  std::string text;
  for (const auto& [state, members] : ranks_by_state) {
    std::vector<std::string> hosts;
    for (const int rank : members) {
      if (std::count(hosts.begin(), hosts.end(), hosts_[rank]) == 0) hosts.push_back(hosts_[rank]);
      if (hosts.size() > kHostsNamed) break;
    }
    if (hosts.size() > kHostsNamed) hosts.back() = "...";
    text += (text.empty() ? "" : "; ") + ranks_text(members) + " on ";
    for (const std::string& host : hosts) text += host + (&host == &hosts.back() ? " " : ", ");
    text += state;
  }
  return text.empty() ? "all ranks have called it, but its data has not all arrived" : text;
}

}  // namespace hpcdl
