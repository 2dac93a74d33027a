#include "transport/nccl/library.h"

#include <dlfcn.h>

#include <mutex>
#include <optional>

namespace hpcdl::nccl {

Library::Library(const std::string& path) {
  void* const handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
#define HPCDL_LOAD(name, result, parameters)                         \
  name = reinterpret_cast<nccl::name*>(dlsym(handle, "nccl" #name)); \
  if (!name) throw std::runtime_error(path + " is no NCCL 2.10 or later: it lacks nccl" #name);
  HPCDL_NCCL_FUNCTIONS(HPCDL_LOAD)
#undef HPCDL_LOAD
  check(GetVersion(&version_));
  if (version_ < kOldestVersion) throw std::runtime_error(path + " is older than NCCL 2.10");
}

std::string Library::describe(Result result) const {
  return std::string("NCCL reported \"") + GetErrorString(result) +
         "\" (NCCL_DEBUG=WARN shows why, and HPCDL_GPU_ROUTE=staged does without NCCL)";
}

void Library::check(Result result) const {
  if (result != Result::Success) throw Error(describe(result));
}

Communicator::Communicator(std::shared_ptr<Library> library, std::shared_ptr<Gpu> gpu, UniqueId id,
                           int size, int rank)
    : library_(std::move(library)), gpu_(std::move(gpu)) {
  const Gpu::Scope current(*gpu_);
  library_->check(library_->CommInitRank(&comm_, size, id, rank));
}

std::string Communicator::async_error() {
  const std::shared_lock lock(mutex_);
  if (aborted_) return "";
  Result error = Result::Success;
  const Result asking = library_->CommGetAsyncError(comm_, &error);
  if (asking != Result::Success) error = asking;
  return error == Result::Success ? "" : library_->describe(error);
}

void Communicator::abort() {
  if (aborted_.exchange(true)) return;
  // A launch that still holds the lock is connecting to a lost peer, which only the abort ends.
  const std::unique_lock lock(mutex_, std::chrono::seconds(1));
  std::optional<Gpu::Scope> current;  // or NCCL would open a context on the thread's default GPU
  try {
    current.emplace(*gpu_);
  } catch (const std::runtime_error&) {
    // The GPU has failed, and NCCL's threads still have to end.
  }
  library_->CommAbort(comm_);
}

}  // namespace hpcdl::nccl
