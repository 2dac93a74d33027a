// health/stalls/: explains an operation that waits for too long, and may end the job.
//
// The ranks that hold it up are not in the collective, so a waiting rank queries their status over
// the side channel.
#pragma once

#include <map>
#include <mutex>

#include "health/membership.h"
#include "health/recent_operations.h"
#include "health/stalls/idle_watch.h"
#include "health/stalls/stall_report.h"

namespace hpcdl {

struct StallLimits {
  Clock::duration warning{};   // zero: never
  Clock::duration shutdown{};  // an operation's own timeout takes its place
  Clock::duration idle{};      // the same, but only time in which no rank works counts
};

class StallWatch {
 public:
  struct Question {
    int asker;
    uint64_t set_key;
    std::string match_key;  // empty for a send or receive
    int peer;               // only for those
  };
  // Gives the verdict on this rank and what it waits for, or nothing if it is not needed.
  using Responder = std::function<std::optional<RankStatus>(const Question&)>;

  // One queue's questioning, kept from one call of watch() to the next.
  struct Inquiry {
    uint64_t number = 0;  // zero while none is open
    uint64_t operation = 0;
    Clock::time_point asked{};
    std::optional<uint64_t> warned_of;
    Clock::time_point watched{};
    Clock::time_point earliest_start{};  // of any wait, once suspensions are taken off
  };

  // `read_stack` may be null. Any thread calls it, whatever the program is doing.
  StallWatch(Membership& membership, int rank, const std::vector<std::string>& hosts,
             StallLimits limits, const RecentOperations& recent,
             std::function<StackTrace()> read_stack);
  ~StallWatch();

  // `respond` runs on the side channel's thread. It is not called after it has been replaced.
  void answer_with(Responder respond);

  // Called several times a second with a queue's oldest operation and the sorted ranks that it
  // needs. Prints warnings, and returns the cause that should end the job once a limit has passed.
  std::optional<Failure> watch(Inquiry& inquiry, const Operation& oldest,
                               const std::vector<int>& ranks);

  // Takes a warning back, so that a log does not blame a stall that passed.
  void finished(const Inquiry& inquiry, const Operation& operation) const {
    if (inquiry.warned_of == operation.serial && !operation.failure) say_it_passed(operation);
  }

  IdleWatch::Polling start_polling() { return IdleWatch::Polling(idle_watch_); }

 private:
  struct Query {
    Clock::time_point time;
    int asker;
  };

  Clock::duration time_waited(Inquiry& inquiry, Clock::time_point since);
  bool may_ask(const std::string& subject, bool is_fatal, Clock::duration interval);
  void note_query(const std::string& subject, bool is_fatal, int asker);
  void ask(Inquiry& inquiry, const Operation& operation, bool is_fatal);
  void hear(std::string_view message);
  void answer(uint64_t number, const Question& question);
  void add_details(RankStatus& answer) const;
  void say_it_passed(const Operation& operation) const;
  std::string ending(const Operation& operation, bool is_fatal) const;

  Membership& membership_;
  const int rank_;
  const std::vector<std::string>& hosts_;
  const StallLimits limits_;
  const RecentOperations& recent_;
  const std::function<StackTrace()> read_stack_;
  IdleWatch idle_watch_;

  std::mutex responder_mutex_;
  Responder respond_;

  std::mutex mutex_;
  uint64_t inquiries_ = 0;
  std::map<uint64_t, std::map<int, RankStatus>> answers_;  // by inquiry and rank
  std::map<std::string, Query> queries_;  // the last by anybody, about each subject
  Clock::time_point last_fatal_query_ = Clock::time_point::min();
};

}  // namespace hpcdl
