#include "health/membership.h"

#include <algorithm>

#include "common/wire.h"

namespace hpcdl {

Membership::Membership(int rank, std::vector<std::string> hosts,
                       const std::vector<SideChannel::Link>& links, std::function<void()> wake)
    : rank_(rank),
      hosts_(std::move(hosts)),
      wake_(std::move(wake)),
      side_channel_(
          rank, links, [this](std::string_view message) { hear(message); },
          [this](int peer) { link_closed(peer); }) {}

Membership::Steps& Membership::steps_of(uint64_t key) {
  const std::lock_guard lock(mutex_);
  return steps_.try_emplace(key, 0).first->second;
}

Failure Membership::caused_by(int rank, const std::string& event) const {
  return {Failure::Type::Stopped,
          "rank " + std::to_string(rank) + " on " + hosts_[rank] + " " + event, rank};
}

std::optional<Failure> Membership::own_failure() {
  if (!anyone_stopped_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return own_failure_;
}

std::optional<Failure> Membership::obstacle(uint64_t key, const std::vector<int>& ranks) {
  if (!anyone_stopped_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return own_failure_ ? own_failure_ : find_obstacle(key, ranks, steps_.at(key));
}

std::optional<Failure> Membership::obstacle_to_step(uint64_t key, const std::vector<int>& ranks,
                                                    uint64_t step) {
  if (!anyone_stopped_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return find_obstacle(key, ranks, step);
}

std::optional<Failure> Membership::find_obstacle(uint64_t key, const std::vector<int>& ranks,
                                                 uint64_t step) {
  if (stop_for_everyone_) return stop_for_everyone_;
  for (auto& [rank, departure] : departures_) {
    if (std::binary_search(ranks.begin(), ranks.end(), rank) && departure.steps[key] <= step) {
      return departure.cause;
    }
  }
  return std::nullopt;
}

std::string Membership::announcement(int rank, const Failure& cause, bool everyone) const {
  std::string message;
  put(message, Topic::Departure, rank, cause.root_cause, cause.type, everyone);
  put_text(message, cause.what());
  return message;
}

void Membership::leave(const Failure& cause, bool everyone) {
  // The lock is held until the news is out, so that a second caller cannot end the process first.
  const std::lock_guard lock(mutex_);
  if (own_failure_) return;
  own_failure_ = cause;
  anyone_stopped_ = true;
  std::string message = announcement(rank_, cause, everyone);
  Departure own{cause, {}};
  for (const auto& [key, steps] : steps_) {
    put(message, key);
    put(message, own.steps[key] = steps.load());
  }
  departures_.emplace(rank_, std::move(own));
  if (everyone && !stop_for_everyone_) stop_for_everyone_ = cause;
  side_channel_.send(message);
  side_channel_.retire();
  wake_();
  wake_ = [] {};
}

bool Membership::has_left(int rank) {
  const std::lock_guard lock(mutex_);
  return departures_.count(rank) > 0;
}

std::vector<int> Membership::neighbours() {
  std::vector<int> ranks = side_channel_.neighbours();
  ranks.erase(std::remove_if(ranks.begin(), ranks.end(), [&](int rank) { return has_left(rank); }),
              ranks.end());
  return ranks;
}

void Membership::send(Topic topic, std::string_view message, int receiver) {
  side_channel_.send(static_cast<char>(topic) + std::string(message), receiver);
}

void Membership::listen(Topic topic, std::function<void(std::string_view)> handler) {
  const std::lock_guard lock(listeners_mutex_);
  listeners_[topic] = std::move(handler);
}

void Membership::hear(std::string_view message) {
  Reader reader(message);
  if (const auto topic = reader.get<Topic>(); topic != Topic::Departure) {
    const std::lock_guard lock(listeners_mutex_);
    if (const auto& handler = listeners_[topic]) handler(message.substr(sizeof topic));
    return;
  }
  const int rank = reader.get<int>();
  const int root_cause = reader.get<int>();
  const auto type = reader.get<Failure::Type>();
  const bool everyone = reader.get<bool>();
  Departure departure{{type, std::string(reader.get_text()), root_cause}, {}};
  while (!reader.at_end()) {
    const auto key = reader.get<uint64_t>();
    departure.steps[key] = reader.get<uint64_t>();
  }
  const std::lock_guard lock(mutex_);
  if (everyone && !stop_for_everyone_) stop_for_everyone_ = departure.cause;
  departures_.emplace(rank, std::move(departure));
  anyone_stopped_ = true;
  news_.notify_all();
  wake_();
}

void Membership::link_closed(int rank) {
  {
    const std::lock_guard lock(mutex_);
    if (departures_.count(rank)) return;
  }
  const std::string message =
      announcement(rank, caused_by(rank, "died (it crashed, was killed, or lost its link)"), true);
  hear(message);
  side_channel_.send(message);
}

std::optional<Failure> Membership::await_news(std::chrono::milliseconds longest) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, longest, [&] { return anyone_stopped_.load(); });
  if (own_failure_) return own_failure_;
  if (stop_for_everyone_ || departures_.empty()) return stop_for_everyone_;
  return departures_.begin()->second.cause;
}

std::optional<Failure> Membership::await_loss(std::chrono::milliseconds longest) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, longest, [&] { return stop_for_everyone_.has_value(); });
  return stop_for_everyone_;
}

}  // namespace hpcdl
