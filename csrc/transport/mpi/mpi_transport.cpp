#include "transport/mpi/mpi_transport.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "transport/mpi/abi.h"
#include "transport/mpi/blocking_collectives.h"

namespace hpcdl::mpi {
namespace {

constexpr size_t kLargestMessage = size_t{1} << 30;  // MPI counts are ints
constexpr std::chrono::milliseconds kCancelTime{200};

template <class Handle>
std::pair<int, int> place_in(const Library& library, Handle communicator) {
  std::pair<int, int> place;
  library.call("MPI_Comm_rank", communicator, &place.first);
  library.call("MPI_Comm_size", communicator, &place.second);
  return place;
}

// The communicator is never freed: MPI would reuse its context, and messages left over from an
// aborted run would reach the next one.
template <class Abi>
class TransportFor final : public MpiTransport {
  using Handle = typename Abi::Handle;

 public:
  TransportFor(std::shared_ptr<Library> library, std::optional<int> parent_handle,
               const std::vector<int>& ranks)
      : library_(std::move(library)) {
    const std::lock_guard lock(library_->mutex());
    const Handle world = library_->resolve(Abi::kWorld);
    const Handle parent = parent_handle ? from_fortran(*parent_handle) : world;
    if (ranks.empty()) {
      library_->call("MPI_Comm_dup", parent, &communicator_);
    } else {
      communicator_ = library_->communicator_among(parent, ranks, 0);
    }
    library_->call("MPI_Comm_set_errhandler", communicator_, library_->resolve(Abi::kErrorsReturn));
    place_ = place_in(*library_, communicator_);
    int* bound = nullptr;
    int found = 0;
    library_->call("MPI_Comm_get_attr", world, Abi::kTagUpperBound, &bound, &found);
    if (found) max_tag_ = *bound;
  }

  int rank() const override { return place_.first; }
  int size() const override { return place_.second; }
  int max_tag() const override { return max_tag_; }
  bool needs_polling() const override { return true; }
  bool has_stray_transfers() const override { return stray_; }

  bool takes_shorter_messages(int) const override { return true; }

  void wake_with(std::function<void()> wake) override {
    const std::lock_guard lock(library_->mutex());
    calls_->wake = std::move(wake);
  }

  std::unique_ptr<MpiCollectives> collectives_among(const std::vector<int>& ranks,
                                                    int tag) override {
    return std::make_unique<BlockingCollectives<Abi>>(library_, calls_, communicator_, ranks, tag);
  }

  TransferPtr send(int peer, int tag, const char* data, size_t bytes) override {
    return post("MPI_Isend", send_, peer, tag, const_cast<char*>(data), bytes);
  }

  TransferPtr receive(int peer, int tag, char* data, size_t bytes) override {
    return post("MPI_Irecv", receive_, peer, tag, data, bytes);
  }

  bool poll() override {
    const std::lock_guard lock(library_->mutex());
    refuse_if_aborted();
    if (!calls_->error.empty()) {
      broken_ = true;
      abort_locked();
      throw TransportError(calls_->error);
    }
    const auto guard = calls_->enter();
    if (requests_.empty()) {
      // A send that MPI calls complete may still sit in its queues.
      int found = 0;
      check("MPI_Iprobe", probe_(Abi::kAnySource, 0, communicator_, &found, ignore_status()));
      return false;
    }
    const size_t before = requests_.size();
    check("MPI_Testsome", collect_finished());
    return requests_.size() < before;
  }

  void abort() override {
    const std::lock_guard lock(library_->mutex());
    std::shared_ptr<void> guard;
    try {
      guard = calls_->enter();
    } catch (const std::runtime_error&) {
      // The GPU's failure may be the reason for this abort.
    }
    abort_locked();
  }

  void guard_calls_with(std::function<std::shared_ptr<void>()> enter) override {
    const std::lock_guard lock(library_->mutex());
    calls_->enter = std::move(enter);
  }

 private:
  using Post = int (*)(void*, int, Handle, int, int, Handle, Handle*);
  using TestSome = int (*)(int, Handle*, int*, int*, void*);
  using Probe = int (*)(int, int, Handle, int*, void*);
  using Cancel = int (*)(Handle*);

  struct Posted {
    TransferPtr transfer;
    bool is_receive;
  };

  static void* ignore_status() { return reinterpret_cast<void*>(Abi::kIgnoreStatus); }

  template <class Function>
  Function function(const char* name) const {
    return reinterpret_cast<Function>(library_->symbol(name));
  }

  Handle from_fortran(int handle) const {
    if constexpr (std::is_pointer_v<Handle>) {
      return function<Handle (*)(int)>("MPI_Comm_f2c")(handle);
    } else {
      return handle;
    }
  }

  TransferPtr post(const char* name, Post start, int peer, int tag, char* data, size_t bytes) {
    auto transfer = std::make_shared<Transfer>();
    transfer->parts_left = static_cast<int>((bytes + kLargestMessage - 1) / kLargestMessage);
    const std::lock_guard lock(library_->mutex());
    refuse_if_aborted();
    const auto guard = calls_->enter();
    for (size_t offset = 0; offset < bytes; offset += kLargestMessage) {
      const int count = static_cast<int>(std::min(bytes - offset, kLargestMessage));
      Handle request{};
      check(name, start(data + offset, count, byte_, peer, tag, communicator_, &request));
      requests_.push_back(request);
      posted_.push_back({transfer, start == receive_});
    }
    return transfer;
  }

  int collect_finished() {
    finished_.resize(requests_.size());
    int count = 0;
    const int code = test_some_(static_cast<int>(requests_.size()), requests_.data(), &count,
                                finished_.data(), ignore_status());
    if (code != 0 || count <= 0) return code;
    std::sort(finished_.begin(), finished_.begin() + count);
    while (count-- > 0) {
      const int index = finished_[count];
      if (!calls_->are_aborted) --posted_[index].transfer->parts_left;
      std::swap(posted_[index], posted_.back());
      std::swap(requests_[index], requests_.back());
      posted_.pop_back();
      requests_.pop_back();
    }
    return 0;
  }

  void check(const char* name, int code) {
    if (code == 0) return;
    broken_ = true;
    abort_locked();
    library_->check(name, code);
  }

  void refuse_if_aborted() const {
    if (calls_->are_aborted) throw TransportError("MPI transfers were aborted");
  }

  // MPI cannot take back a send, nor a receive or a collective that has begun.
  void abort_locked() {
    if (calls_->are_aborted.exchange(true)) return;
    if (!broken_) {
      for (size_t index = 0; index < requests_.size(); ++index) {
        if (posted_[index].is_receive) function<Cancel>("MPI_Cancel")(&requests_[index]);
      }
      const auto deadline = Clock::now() + kCancelTime;
      while ((!requests_.empty() || calls_->running > 0) && Clock::now() < deadline) {
        if (collect_finished() != 0) break;
      }
    }
    stray_ = !requests_.empty() || calls_->running > 0;
    if (broken_) return library_->never_finish();
    for (Handle& request : requests_) function<Cancel>("MPI_Request_free")(&request);
  }

  const std::shared_ptr<Library> library_;
  const Post send_ = function<Post>("MPI_Isend");
  const Post receive_ = function<Post>("MPI_Irecv");
  const TestSome test_some_ = function<TestSome>("MPI_Testsome");
  const Probe probe_ = function<Probe>("MPI_Iprobe");
  const Handle byte_ = library_->resolve(Abi::kByte);
  Handle communicator_{};
  std::pair<int, int> place_;
  int max_tag_ = 32767;  // the least that the standard allows

  std::vector<Handle> requests_;
  std::vector<Posted> posted_;  // parallel to requests_
  std::vector<int> finished_;
  const std::shared_ptr<BlockingCalls> calls_ = std::make_shared<BlockingCalls>();
  bool broken_ = false;
  std::atomic<bool> stray_{false};
};

}  // namespace

std::shared_ptr<MpiTransport> connect(std::shared_ptr<Library> library,
                                      std::optional<int> communicator,
                                      const std::vector<int>& ranks) {
  if (library->is_open_mpi()) {
    return std::make_shared<TransportFor<OpenMpiAbi>>(std::move(library), communicator, ranks);
  }
  return std::make_shared<TransportFor<MpichAbi>>(std::move(library), communicator, ranks);
}

std::pair<int, int> place_in_world(Library& library) {
  const std::lock_guard lock(library.mutex());
  return library.is_open_mpi() ? place_in(library, library.resolve(OpenMpiAbi::kWorld))
                               : place_in(library, MpichAbi::kWorld);
}

}  // namespace hpcdl::mpi
