#include "timeline/writer.h"

#include <cstdio>
#include <system_error>
#include <utility>

#include "common/background_thread.h"

namespace hpcdl {
namespace {

constexpr std::chrono::milliseconds kCollectPeriod{250};
constexpr std::chrono::seconds kStartAndStopTime{2};
// After this, a round is written without the ranks that have not told of it.
constexpr std::chrono::seconds kRecordTime{5};
constexpr int kFirstClockReadings = 8;

}  // namespace

TimelineWriter::TimelineWriter(Membership& membership, const std::vector<std::string>& hosts,
                               std::unique_ptr<TraceFile> file,
                               std::function<std::string()> take_own_records,
                               std::atomic<bool>& recording)
    : membership_(membership),
      hosts_(hosts),
      file_(std::move(file)),
      take_own_records_(std::move(take_own_records)),
      recording_(recording),
      last_answered_(hosts.size(), kNoTime) {
  membership_.listen(Topic::Timeline, [this](std::string_view message) { hear(message); });
  for (int reading = 0; reading < kFirstClockReadings; ++reading) {
    if (!collect(kStartAndStopTime)) break;
  }
  recording_ = true;
  thread_ = start_background_thread("hpcdl-timeline", [this] { run(); });
}

TimelineWriter::~TimelineWriter() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void TimelineWriter::run() {
  try {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kCollectPeriod, [&] { return stopping_; })) {
      lock.unlock();
      collect(kCollectPeriod);
      write_rounds(Clock::now() - kRecordTime);
      lock.lock();
    }
    lock.unlock();
    finish();
  } catch (const std::system_error& error) {
    std::fprintf(stderr, "hpcdl: the timeline ends here, because '%s' cannot be written: %s\n",
                 file_->path().c_str(), error.code().message().c_str());
  }
  recording_ = false;
  membership_.listen(Topic::Timeline, nullptr);
  membership_.send(Topic::Timeline, std::string(1, static_cast<char>(TimelineMessage::End)));
}

// Other ranks may still be inside an operation that is over here.
void TimelineWriter::finish() {
  const auto deadline = Clock::now() + kStartAndStopTime;
  bool all_answer = collect(kStartAndStopTime);
  const auto stopped = Clock::now();
  while (all_answer && write_rounds({}) < stopped && Clock::now() < deadline &&
         !membership_.await_loss(std::chrono::milliseconds(1))) {
    all_answer = collect(deadline - Clock::now());
  }
  write_rounds(Clock::time_point::max());
}

// Returns whether all ranks that are still in the job have answered.
bool TimelineWriter::collect(Clock::duration patience) {
  const auto asked = Clock::now();
  std::string request;
  put(request, TimelineMessage::Request, nanoseconds_of(asked));
  membership_.send(Topic::Timeline, request);

  std::unique_lock lock(mutex_);
  size_t awaited = kTimelineRank + 1;
  while (awaited < hosts_.size()) {
    if (last_answered_[awaited] >= nanoseconds_of(asked) || membership_.has_left(awaited)) {
      ++awaited;
    } else if (Clock::now() > asked + patience || membership_.own_failure()) {
      break;
    } else {
      changed_.wait_for(lock, std::chrono::milliseconds(10));
    }
  }
  const auto inbox = std::exchange(inbox_, {});
  const auto offsets = offsets_;
  lock.unlock();

  add_records(kTimelineRank, 0, take_own_records_());
  for (const auto& [rank, records] : inbox) {
    const auto offset = offsets.find(hosts_[rank]);
    if (offset != offsets.end()) add_records(rank, offset->second.value(), records);
  }
  return awaited == hosts_.size();
}

void TimelineWriter::hear(std::string_view message) {
  const int64_t now = nanoseconds_of(Clock::now());
  Reader reader(message);
  const auto type = reader.get<TimelineMessage>();
  const int rank = reader.get<int>();
  const auto asked = reader.get<int64_t>();
  const std::lock_guard lock(mutex_);
  if (type == TimelineMessage::Clock) {
    return offsets_[hosts_[rank]].learn(asked, reader.get<int64_t>(), now);
  }
  inbox_.emplace_back(rank, message.substr(sizeof type + sizeof rank + sizeof asked));
  last_answered_[rank] = std::max(last_answered_[rank], asked);
  changed_.notify_all();
}

void TimelineWriter::add_records(int rank, int64_t clock_offset, std::string_view records) {
  const auto now = Clock::now();
  for (Reader reader(records); !reader.at_end();) {
    OpenRound& round = rounds_[{reader.get<uint64_t>(), reader.get<uint64_t>()}];
    if (round.arrivals.empty()) round.first_seen = now;
    round.arrivals.push_back({rank, clock_offset, std::string(reader.get_text())});
    const std::string_view description = reader.get_text();
    if (!description.empty()) round.description = description;
  }
}

// Writes each set's rounds in order. Returns since when the oldest one has been lacking a rank.
Clock::time_point TimelineWriter::write_rounds(Clock::time_point given_up_before) {
  auto oldest = Clock::time_point::max();
  for (auto entry = rounds_.begin(); entry != rounds_.end();) {
    const uint64_t set_key = entry->first.first;
    OpenRound& round = entry->second;
    const bool is_awaited = round.first_seen >= given_up_before;
    if (round.description.empty()) {
      entry = is_awaited ? std::next(entry) : rounds_.erase(entry);
    } else if (is_awaited &&
               round.arrivals.size() < Reader(round.description).get<TimelineBatch>().members) {
      oldest = std::min(oldest, round.first_seen);
      entry = rounds_.upper_bound({set_key, UINT64_MAX});
    } else {
      std::sort(round.arrivals.begin(), round.arrivals.end(),
                [](const auto& a, const auto& b) { return a.rank < b.rank; });
      file_->add_round(set_key, round.description, round.arrivals);
      entry = rounds_.erase(entry);
    }
  }
  file_->flush();
  return oldest;
}

}  // namespace hpcdl
