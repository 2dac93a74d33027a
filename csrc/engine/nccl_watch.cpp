#include "engine/nccl_watch.h"

#include "engine/background_thread.h"
#include "engine/text.h"

namespace hpcdl {
namespace {

constexpr std::chrono::milliseconds kNcclWatchPeriod{20};

// A kernel ends when its data is queued, and NCCL's own thread may still be sending that.
constexpr std::chrono::milliseconds kLingerTime{200};

}  // namespace

void NcclWatch::adopt(const std::shared_ptr<nccl::Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  const auto is_gone = [](const auto& known) { return known.expired(); };
  communicators_.erase(std::remove_if(communicators_.begin(), communicators_.end(), is_gone),
                       communicators_.end());
  communicators_.push_back(communicator);
  if (!thread_.joinable()) thread_ = start_background_thread("hpcdl-nccl", [this] { watch(); });
}

void NcclWatch::launching(Launch launch) {
  const std::lock_guard lock(mutex_);
  if (aborted_) throw std::runtime_error("NCCL was aborted");
  const bool watch_sleeps = launches_.empty();
  forget_finished();
  if (launches_.empty()) last_progress_ = Clock::now();
  launches_.push_back(std::move(launch));
  if (watch_sleeps) changed_.notify_one();
}

void NcclWatch::launched(Gpu::EventPtr finished) {
  const std::lock_guard lock(mutex_);
  if (aborted_) throw std::runtime_error("NCCL was aborted");
  launches_.back().finished = std::move(finished);
}

void NcclWatch::forget_finished() {
  while (!launches_.empty() && launches_.front().finished &&
         launches_.front().finished->has_happened()) {
    launches_.pop_front();
    last_progress_ = Clock::now();
  }
}

std::optional<Failure> NcclWatch::find_trouble() {
  try {
    forget_finished();
  } catch (const std::runtime_error& error) {
    return membership_.caused_here(std::string("failed: ") + error.what());
  }
  if (launches_.empty()) return std::nullopt;

  const Launch& oldest = launches_.front();
  if (auto obstacle = membership_.obstacle_to_step(oldest.set_key, *oldest.ranks, oldest.step))
    return obstacle;
  for (const auto& known : communicators_) {
    const auto communicator = known.lock();
    const std::string error = communicator ? communicator->async_error() : "";
    if (error.empty()) continue;
    return membership_.await_loss(std::chrono::seconds(1))
        .value_or(membership_.caused_here("failed: " + error));
  }
  if (timeout_.count() == 0 || Clock::now() - last_progress_ < timeout_) return std::nullopt;
  return membership_.caused_here("gave up on NCCL, which had not finished " +
                                 oldest.example->label() + " among " + ranks_text(*oldest.ranks) +
                                 " after " + std::to_string(timeout_.count()) +
                                 " s (HPCDL_NCCL_TIMEOUT_SECONDS)");
}

void NcclWatch::watch() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return closing_ || !launches_.empty(); });
    if (launches_.empty()) {
      changed_.wait_until(lock, last_progress_ + kLingerTime, [] { return false; });
      break;
    }
    changed_.wait_for(lock, kNcclWatchPeriod);
    if (const auto trouble = find_trouble()) {
      alarm_(*trouble, launches_.front().finished != nullptr);
      break;
    }
  }
  abort_all(lock);
}

// All at once: each abort waits for the stream, on which another communicator's kernel may spin.
void NcclWatch::abort_all(std::unique_lock<std::mutex>& lock) {
  aborted_ = true;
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
  std::unique_lock lock(mutex_);
  closing_ = true;
  changed_.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace hpcdl
