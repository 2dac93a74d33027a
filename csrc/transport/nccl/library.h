// transport/nccl/: NCCL or RCCL, loaded at run time.
#pragma once

#include <atomic>
#include <memory>
#include <shared_mutex>
#include <stdexcept>
#include <string>

#include "device/gpu.h"
#include "transport/nccl/abi.h"

namespace hpcdl::nccl {

// It may be the echo of a peer's death.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Never unloaded.
class Library {
 public:
  explicit Library(const std::string& path);

  int version() const { return version_; }
  std::string describe(Result result) const;
  void check(Result result) const;

#define HPCDL_DECLARE(name, result, parameters) nccl::name* name;
  HPCDL_NCCL_FUNCTIONS(HPCDL_DECLARE)
#undef HPCDL_DECLARE

 private:
  int version_ = 0;
};

// One thread at a time launches on a communicator, and any other may abort it.
class Communicator {
 public:
  // Waits for all members.
  Communicator(std::shared_ptr<Library> library, std::shared_ptr<Gpu> gpu, UniqueId id, int size,
               int rank);
  ~Communicator() { abort(); }

  // Calls `launch(library, comm)`, which returns a Result.
  template <class Launch>
  void run(Launch launch) {
    const std::shared_lock lock(mutex_);
    if (aborted_) throw std::runtime_error("NCCL was aborted");
    library_->check(launch(*library_, comm_));
  }

  // Empty unless the communicator has failed in the background.
  std::string async_error();

  // Makes its kernels end, with whatever they have computed, and frees it. Safe to repeat.
  void abort();

 private:
  const std::shared_ptr<Library> library_;
  const std::shared_ptr<Gpu> gpu_;
  Comm comm_ = nullptr;
  std::shared_timed_mutex mutex_;
  std::atomic<bool> aborted_{false};
};

}  // namespace hpcdl::nccl
