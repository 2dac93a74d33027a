#include "transport/nccl/communicator.h"

#include <optional>

#include "common/background_thread.h"

namespace hpcdl::nccl {
namespace {

Result state_of(const Library& library, Comm comm) {
  Result state = Result::Success;
  const Result asking = library.CommGetAsyncError(comm, &state);
  return asking == Result::Success ? state : asking;
}

bool has_finalized(const Library& library, Comm comm) {
  if (state_of(library, comm) != Result::Success) return false;
  const auto deadline = Clock::now() + Communicator::kEndingTime / 2;
  Result result = library.CommFinalize(comm);
  for (; result == Result::InProgress && Clock::now() < deadline;
       result = state_of(library, comm)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return result == Result::Success;
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Library> library, std::shared_ptr<Gpu> gpu, UniqueId id,
                           int size, int rank)
    : library_(std::move(library)), gpu_(std::move(gpu)) {
  // On a thread of its own, which is left behind if a call that blocks never connects.
  const auto connect = std::make_shared<std::packaged_task<Comm()>>(
      [library = library_, gpu = gpu_, id, size, rank] {
        const Gpu::Scope current(*gpu);
        Config config;
        config.blocking = library->version() < kOldestNonBlockingVersion;
        Comm comm = nullptr;
        const Result result = library->CommInitRankConfig(&comm, size, id, rank, &config);
        if (result != Result::InProgress) library->check(result);
        return comm;
      });
  connecting_ = connect->get_future();
  start_background_thread("hpcdl-nccl-init", [connect] { (*connect)(); }).detach();
}

Communicator::~Communicator() {
  if (comm_) end(Ending::Finalize).wait_for(kEndingTime);
}

Comm Communicator::live_comm() const {
  if (!comm_) throw std::runtime_error("NCCL was aborted");
  return comm_;
}

bool Communicator::is_ready() {
  const std::lock_guard lock(mutex_);
  if (connecting_.valid()) {
    if (connecting_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    comm_ = connecting_.get();
  }
  const Result state = state_of(*library_, live_comm());
  if (state != Result::InProgress) library_->check(state);
  return state == Result::Success;
}

std::string Communicator::async_error() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  const Result state = lock && comm_ ? state_of(*library_, comm_) : Result::Success;
  return state == Result::Success || state == Result::InProgress ? "" : library_->describe(state);
}

std::shared_future<void> Communicator::end(Ending ending) {
  // Only a call that blocks can stay that long. The communicator is then left alone.
  // By the system clock, since ThreadSanitizer does not see a lock that is taken by the steady one.
  const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + kEndingTime);
  if (!lock) return std::async(std::launch::deferred, [] {}).share();
  if (!comm_) return ended_;
  const auto release = std::make_shared<std::packaged_task<void()>>(
      [library = library_, gpu = gpu_, comm = std::exchange(comm_, nullptr), ending] {
        std::optional<Gpu::Scope> current;  // or NCCL would open a context on GPU 0
        try {
          current.emplace(*gpu);
        } catch (const std::runtime_error&) {
          // The GPU has failed, and NCCL's threads still have to end.
        }
        const bool is_flushed = ending == Ending::Finalize && has_finalized(*library, comm);
        is_flushed ? library->CommDestroy(comm) : library->CommAbort(comm);
      });
  ended_ = release->get_future();
  start_background_thread("hpcdl-nccl-end", [release] { (*release)(); }).detach();
  return ended_;
}

}  // namespace hpcdl::nccl
