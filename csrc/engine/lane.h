// A lane is a queue of operations that makes progress independently of all others.
//
// One thread at a time drives it. A caller that waits does so itself, so that a blocking call wakes
// no thread. The lane's worker drives only while operations are pending that nobody waits for.
#pragma once

#include <condition_variable>
#include <thread>
#include <unordered_set>

#include "engine/context.h"

namespace hpcdl {

enum class Urgency {
  Blocking,  // the caller waits next
  Prompt,
  Batched,  // more is coming: start when there is enough to fuse, or somebody waits
};

class Lane {
 public:
  explicit Lane(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  virtual ~Lane() = default;

  void submit(const OperationPtr& operation, Urgency urgency);

  // Both free the operation's name once it is done. Neither throws its failure.
  void wait(Operation& operation, const Interrupt& interrupt);
  bool poll(Operation& operation);

  bool is_idle();

  // Throws if this thread is the driver, and would have to wait for itself.
  void refuse_reentry();

  // Ends the worker. The lane is idle, or the engine has stopped. Call it before destruction.
  void close();

 protected:
  // Called with the lock held. admit() refuses an operation by throwing.
  virtual void admit(Operation&) {}
  virtual void release(Operation&) {}

  // Called by the driver. advance() waits until it has made some progress; check() throws if it
  // never will.
  virtual void advance(Waiter& waiter) = 0;
  virtual void check() = 0;

  // Whether the driver should call take_submissions(), and whether it has to poll for that.
  bool has_submissions();
  bool awaits_events() const { return !unready_.empty(); }

  // Operations whose tensors are ready, in the order of submission.
  const std::vector<OperationPtr>& take_submissions();
  void finish(const std::vector<OperationPtr>& operations);

  const std::shared_ptr<Context> context_;
  std::mutex mutex_;

 private:
  class DriverWaiter;

  void work();
  void drive(std::unique_lock<std::mutex>& lock, const Operation* goal, const Interrupt& interrupt);
  void fail_all(const Failure& cause);
  void hurry();
  void call_worker();
  bool is_driven() const { return driver_ != std::thread::id(); }

  std::unordered_set<OperationPtr> pending_;
  std::vector<OperationPtr> inbox_;
  size_t batched_bytes_ = 0;
  std::atomic<Clock::time_point> inbox_due_{Clock::time_point::max()};

  std::vector<OperationPtr> unready_, taken_;  // only for the driver

  std::thread::id driver_;
  std::atomic<int> blocked_callers_{0};
  std::condition_variable progress_;
  std::condition_variable work_;
  std::thread worker_;
  bool closed_ = false;
};

}  // namespace hpcdl
