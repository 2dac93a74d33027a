#include "health/nccl_watch.h"

#include "common/background_thread.h"
#include "common/text.h"

namespace hpcdl {
namespace {

constexpr std::chrono::milliseconds kNcclWatchPeriod{20};

// Before an abort. After success, NCCL's own thread may still be sending what a kernel has queued.
// After an alarm, the peers must hear of it before the abort lets their kernels end.
constexpr std::chrono::milliseconds kLingerTime{200};

}  // namespace

void NcclWatch::adopt(const std::shared_ptr<nccl::Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  const auto is_gone = [](const auto& known) { return known.expired(); };
  communicators_.erase(std::remove_if(communicators_.begin(), communicators_.end(), is_gone),
                       communicators_.end());
  communicators_.push_back(communicator);
  if (mark_) return;
  mark_ = reinterpret_cast<uint64_t*>(mark_buffer_.at_least(sizeof *mark_));
  *mark_ = 0;
  thread_ = start_background_thread("hpcdl-nccl", [this] { watch(); });
}

void NcclWatch::launching(Launch launch) {
  const std::lock_guard lock(mutex_);
  if (alarmed_) throw std::runtime_error("NCCL was aborted");
  launches_.push_back(std::move(launch));
  if (launches_.size() > 1) return;
  last_progress_ = Clock::now();
  changed_.notify_all();
}

void NcclWatch::launched() {
  gpu_.enter()->mark(gpu_.stream(), mark_, last_number_ + 1);
  const std::lock_guard lock(mutex_);
  if (alarmed_) throw std::runtime_error("NCCL was aborted");
  launches_.back().number = ++last_number_;
}

void NcclWatch::drain() {
  std::unique_lock lock(mutex_);
  const uint64_t goal = last_number_;
  while (!alarmed_ && !launches_.empty() && launches_.front().number != 0 &&
         launches_.front().number <= goal) {
    changed_.wait_for(lock, kNcclWatchPeriod);
    lock.unlock();
    std::optional<Failure> fault;
    try {
      gpu_.record()->has_happened();  // a GPU that has faulted sets no more marks
    } catch (const std::runtime_error& error) {
      fault = membership_.caused_here(std::string("failed: ") + error.what());
    }
    lock.lock();
    if (fault) fault_ = fault;
  }
}

// A peer's abort can make a kernel end with garbage, so one counts as finished only if there was
// still no obstacle after its mark was seen.
std::optional<Failure> NcclWatch::forget_finished() {
  const uint64_t ended = __atomic_load_n(mark_, __ATOMIC_ACQUIRE);
  for (; !launches_.empty(); launches_.pop_front(), last_progress_ = Clock::now()) {
    const Launch& oldest = launches_.front();
    if (auto obstacle = membership_.obstacle_to_step(oldest.set_key, *oldest.ranks, oldest.step))
      return obstacle;
    if (oldest.number == 0 || oldest.number > ended) break;
  }
  return std::nullopt;
}

std::optional<Failure> NcclWatch::find_trouble() {
  if (fault_) return fault_;
  if (auto obstacle = forget_finished()) return obstacle;
  if (launches_.empty()) return std::nullopt;

  const Launch& oldest = launches_.front();
  for (const auto& known : communicators_) {
    const auto communicator = known.lock();
    const std::string error = communicator ? communicator->async_error() : "";
    if (error.empty()) continue;
    return membership_.await_loss(std::chrono::seconds(1))
        .value_or(membership_.caused_here("failed: " + error));
  }
  const Timeouts& given = oldest.example->timeouts;
  const Clock::duration limit = given.own_or(timeout_);
  if (limit.count() == 0 || Clock::now() - last_progress_ < limit) return std::nullopt;
  return membership_.caused_here(
      "gave up on NCCL, which had not finished " + oldest.example->label() + " among " +
      ranks_text(*oldest.ranks) + " after " + whole_seconds(limit) +
      (limit == timeout_ ? " (HPCDL_NCCL_TIMEOUT_SECONDS)" : " (timeout=)"));
}

void NcclWatch::watch() {
  std::unique_lock lock(mutex_);
  while (!alarmed_) {
    changed_.wait(lock, [&] { return closing_ || !launches_.empty(); });
    if (launches_.empty()) break;
    const auto before = Clock::now();
    changed_.wait_for(lock, kNcclWatchPeriod);
    if (Clock::now() - before > kShortestSuspension) last_progress_ = Clock::now();
    if (const auto trouble = find_trouble()) {
      alarm_(*trouble, !launches_.empty() && launches_.front().number != 0);
      alarmed_ = true;
      last_progress_ = Clock::now();
    }
  }
  changed_.wait_until(lock, last_progress_ + kLingerTime, [] { return false; });
  abort_all(lock);
}

// All at once: each abort waits for the stream, on which another communicator's kernel may spin.
void NcclWatch::abort_all(std::unique_lock<std::mutex>& lock) {
  alarmed_ = true;
  launches_.clear();
  std::vector<std::thread> aborts;
  for (const auto& known : communicators_) {
    if (const auto communicator = known.lock())
      aborts.emplace_back([communicator] { communicator->abort(); });
  }
  lock.unlock();
  for (std::thread& abort : aborts) abort.join();
}

void NcclWatch::close() {
  drain();
  std::unique_lock lock(mutex_);
  closing_ = true;
  changed_.notify_all();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace hpcdl
