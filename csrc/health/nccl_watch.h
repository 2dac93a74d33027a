// NCCL's kernels spin for ever on a lost peer, long after the call that launched them has returned.
// This thread follows them, and aborts NCCL once one can no longer end.
//
// It reads their progress from pinned memory. Asking CUDA would spoil a graph capture on another
// thread, and could block behind a call that waits for the very kernel that hangs.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "health/membership.h"
#include "transport/nccl/library.h"

namespace hpcdl {

class NcclWatch {
 public:
  struct Launch {
    uint64_t set_key;
    uint64_t step;
    std::shared_ptr<const std::vector<int>> ranks;
    OperationPtr example;
    uint64_t number = 0;  // 0 while it is being launched
  };

  // Is told the cause before NCCL is aborted, and whether the program may already hold results
  // that will now be garbage.
  using Alarm = std::function<void(const Failure& cause, bool results_are_spoiled)>;

  NcclWatch(Gpu& gpu, Membership& membership, std::chrono::seconds timeout, Alarm alarm)
      : gpu_(gpu),
        mark_buffer_(gpu, true),
        membership_(membership),
        timeout_(timeout),
        alarm_(std::move(alarm)) {}
  ~NcclWatch() { close(); }

  void adopt(const std::shared_ptr<nccl::Communicator>& communicator);

  // These enclose a launch, which may itself block on a peer. One launches at a time.
  void launching(Launch launch);
  void launched();

  // Waits until what has been launched has ended, or the alarm has been given.
  void drain();

  // Lets what can still end do so, then frees all communicators. The rank has left the job.
  void close();

 private:
  void watch();
  std::optional<Failure> forget_finished();
  std::optional<Failure> find_trouble();
  void abort_all(std::unique_lock<std::mutex>& lock);

  Gpu& gpu_;
  GpuBuffer mark_buffer_;
  Membership& membership_;
  const std::chrono::seconds timeout_;
  const Alarm alarm_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::weak_ptr<nccl::Communicator>> communicators_;
  std::list<Launch> launches_;  // in the stream's order
  uint64_t* mark_ = nullptr;    // the number of the latest launch that has ended
  uint64_t last_number_ = 0;
  std::optional<Failure> fault_;
  Clock::time_point last_progress_;
  bool alarmed_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace hpcdl
