// Explains an operation that has been pending for too long. The ranks that hold it up are not in
// the collective, so a waiting rank calls the roll over the side channel.
#pragma once

#include <map>
#include <mutex>

#include "engine/membership.h"
#include "transport/waiter.h"

namespace hpcdl {

struct StallLimits {
  Clock::duration warning{};  // zero: never
  Clock::duration shutdown{};
};

class StallWatch {
 public:
  struct Answer {
    bool has_submitted = false;
    std::string waits_for;  // the label of the rank's oldest pending operation, if any
  };
  using Responder = std::function<Answer(uint64_t set_key, const std::string& match_key)>;

  // One lane's questioning, kept from one call of watch() to the next.
  struct Inquiry {
    uint64_t number = 0;  // zero while none is open
    std::string subject;
    Clock::time_point asked{};
  };

  StallWatch(Membership& membership, int rank, const std::vector<std::string>& hosts,
             StallLimits limits);
  ~StallWatch();

  // `respond` runs on the side channel's thread. It is not called after it has been replaced.
  void answer_with(Responder respond);

  // Called now and then with a lane's oldest operation and the sorted ranks that it needs. Prints
  // warnings, and returns the event that should end the job once the shutdown limit has passed.
  std::optional<std::string> watch(Inquiry& inquiry, const Operation& oldest,
                                   const std::vector<int>& ranks);

 private:
  void hear(std::string_view message);
  void ask(Inquiry& inquiry, const Operation& operation);
  std::string findings(Inquiry& inquiry, const std::vector<int>& ranks);

  Membership& membership_;
  const int rank_;
  const std::vector<std::string>& hosts_;
  const StallLimits limits_;

  std::mutex responder_mutex_;
  Responder respond_;

  std::mutex mutex_;
  uint64_t inquiries_ = 0;
  std::map<uint64_t, std::map<int, Answer>> answers_;    // by inquiry and rank
  std::map<std::string, Clock::time_point> last_asked_;  // by anybody, about each subject
};

}  // namespace hpcdl
