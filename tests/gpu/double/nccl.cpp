// NCCL for the simulated device, over Unix sockets. As with the real one, a call only puts a kernel
// on the stream, and that kernel blocks the stream until the peers' have come or it is aborted.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "cuda_runtime.h"
#include "kernels/elements.h"
#include "transport/nccl/abi.h"

extern "C" long number(const char* name, long change);

namespace hpcdl::nccl {

constexpr Result kInvalidUsage{5}, kRemoteError{6};

struct CommObject {
  int rank;
  std::vector<int> sockets;
  std::atomic<bool> aborted{false};
  std::atomic<Result> error{Result::Success};
  bool blocks = true;
  std::atomic<bool> is_in_progress{false};
  std::atomic<int> callers{0};
};

namespace {

struct Transfer {
  int peer;
  bool sends;
  char* data;
  size_t bytes;
};

// Never freed, since a kernel may still be looking at one that was aborted.
Comm keep(Comm comm) {
  static auto& all = *new std::vector<Comm>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return all.emplace_back(comm);
}

sockaddr_un address_of(const UniqueId& id, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  // In the abstract namespace, which leaves no file.
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "hpcdl-test-%.60s-%d", id.bytes,
                rank);
  return address;
}

// Returns false if the communicator was aborted first.
bool exchange(Comm comm, std::vector<Transfer> transfers) {
  for (;;) {
    if (number("nccl reports an error", 0)) comm->error = kRemoteError;
    const bool stuck = comm->error != Result::Success || number("nccl hangs", 0);
    if (comm->aborted && !number("nccl's kernels ignore an abort", 0)) {
      // NCCL's kernel then skips its work, but still tells the peers that their data is there.
      for (const auto& [peer, sends, data, bytes] : transfers) {
        const std::string junk =
            bytes == sizeof bytes ? std::string(data, bytes) : std::string(bytes, 0);
        if (sends) send(comm->sockets[peer], junk.data(), bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
      }
      return false;
    }
    std::vector<pollfd> waiting;
    for (auto& [peer, sends, data, bytes] : transfers) {
      if (bytes == 0 || stuck) continue;
      const int socket = comm->sockets[peer];
      const ssize_t moved = sends ? send(socket, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                  : recv(socket, data, bytes, MSG_DONTWAIT);
      if (moved == 0 || (moved < 0 && errno != EAGAIN)) comm->error = kRemoteError;
      if (moved > 0) data += moved, bytes -= moved;
      if (bytes > 0) waiting.push_back({socket, static_cast<short>(sends ? POLLOUT : POLLIN), 0});
    }
    if (waiting.empty() && !stuck) return true;
    poll(waiting.data(), waiting.size(), 5);
  }
}

// Everybody's `mine`, or nothing after an abort.
std::vector<std::string> gather(Comm comm, std::string mine) {
  std::vector<std::string> all(comm->sockets.size(), mine);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < static_cast<int>(all.size()); ++peer) {
    if (peer == comm->rank) continue;
    transfers.push_back({peer, true, mine.data(), mine.size()});
    transfers.push_back({peer, false, all[peer].data(), mine.size()});
  }
  return exchange(comm, transfers) ? all : std::vector<std::string>();
}

[[noreturn]] void misused(const char* how) {
  std::fprintf(stderr, "simulated NCCL: %s\n", how);
  std::abort();
}

char* on_device(const void* address) {
  if (behind(address) == address && !number("all memory is on the device", 0))
    misused("a host address");
  return behind(address);
}

void nccl_touches(Stream stream, const void* address, size_t bytes, bool writes) {
  touch(reinterpret_cast<cudaStream_t>(stream), address, bytes, writes, "NCCL");
}

// NCCL connects in a call, or without blocking on a thread of its own.
Result after_connecting(Comm comm, const char* obstacle, std::function<void()> work) {
  if (comm->aborted) misused("a call on an aborted communicator");
  if (comm->is_in_progress) misused("a call while another is in progress");
  int device = 0;
  cudaGetDevice(&device);
  const auto run = [=] {
    cudaSetDevice(device);
    while (number(obstacle, 0) && !comm->aborted) usleep(5000);
    if (!comm->aborted) work();
    comm->is_in_progress = false;
  };
  if (comm->blocks) {
    ++comm->callers;
    run();
    --comm->callers;
    return comm->error;
  }
  comm->is_in_progress = true;
  std::thread(run).detach();
  return Result{7};
}

Result launch(Comm comm, Stream stream, std::function<void()> kernel) {
  number("nccl calls", 1);
  return after_connecting(comm, "nccl's launch cannot connect",
                          [=] { enqueue(reinterpret_cast<cudaStream_t>(stream), kernel); });
}

// `finish` gets everybody's input.
Result collective(Comm comm, Stream stream, const void* input, size_t bytes,
                  std::function<void(std::vector<std::string>&)> finish) {
  nccl_touches(stream, input, bytes, false);
  if (number("nccl keeps a log", 0))
    number(("bytes of nccl call " + std::to_string(number("nccl calls", 0))).c_str(), bytes);
  return launch(comm, stream, [=, source = on_device(input)] {
    const std::string size(reinterpret_cast<const char*>(&bytes), sizeof bytes);
    for (const std::string& theirs : gather(comm, size)) {
      if (theirs != size) misused("the ranks' calls differ");
    }
    std::vector<std::string> all = gather(comm, std::string(source, bytes));
    if (!all.empty()) finish(all);
    // A sender's kernel may end before the receiver's has taken its data.
    for (long left = number("nccl receives late", 0); left > 0; --left) usleep(1000);
  });
}

DType dtype_of(Type type) {
  switch (type) {
    case Type::Int32:
      return DType::Int32;
    case Type::Int8:
      return DType::Int8;
    case Type::UInt8:
      return DType::UInt8;
    case Type::Int64:
      return DType::Int64;
    case Type::UInt64:
      return DType::UInt64;
    case Type::Float16:
      return DType::Float16;
    case Type::BFloat16:
      return DType::BFloat16;
    case Type::Float32:
      return DType::Float32;
    default:
      return DType::Float64;
  }
}

// Into all[0], rounding to the type at each step.
void reduce(std::vector<std::string>& all, Type type, Op op) {
  constexpr ReduceOp kOps[] = {ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min,
                               ReduceOp::Sum};
  with_types(dtype_of(type), [&](auto element, auto partial) {
    using T = decltype(element);
    using Wide = decltype(partial);
    with_op<Wide>(kOps[static_cast<int>(op)], [&](auto combine) {
      if constexpr (std::is_floating_point_v<Wide>) {
        for (size_t rank = 0; rank < all.size() && op == Op{4};
             ++rank) {  // an average scales first
          T* const terms = reinterpret_cast<T*>(all[rank].data());
          for (size_t at = 0; at < all[0].size() / sizeof(T); ++at) {
            terms[at] = cast<T>(cast<Wide>(terms[at]) * (Wide{1} / all.size()));
          }
        }
      }
      T* const result = reinterpret_cast<T*>(all[0].data());
      for (size_t rank = 1 + number("nccl drops a term", 0); rank < all.size(); ++rank) {
        const T* const next = reinterpret_cast<const T*>(all[rank].data());
        for (size_t at = 0; at < all[0].size() / sizeof(T); ++at) {
          result[at] = cast<T>(combine.apply(cast<Wide>(result[at]), cast<Wide>(next[at])));
        }
      }
    });
  });
}

size_t bytes_of(size_t count, Type type) { return count * info(dtype_of(type)).bytes; }

thread_local struct {
  Comm comm;
  Stream stream;
  std::vector<Transfer> transfers;
} group;

Result add_to_group(Transfer transfer, Comm comm, Stream stream) {
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(transfer);
  return Result::Success;
}

}  // namespace

extern "C" {

#define DECLARE(name, result, parameters) nccl::name nccl##name;
HPCDL_NCCL_FUNCTIONS(DECLARE)

Result ncclGetVersion(int* version) {
  return *version = number("nccl is old", 0) ? 22501 : 22809, Result::Success;
}
const char* ncclGetErrorString(Result result) {
  return result == kInvalidUsage ? "invalid usage" : "remote process exited";
}

Result ncclGetUniqueId(UniqueId* id) {
  std::snprintf(id->bytes, sizeof id->bytes, "nccl-%d-%ld", getpid(), number("nccl ids", 1));
  return Result::Success;
}

static void connect_to_peers(Comm comm, UniqueId id) {
  const int rank = comm->rank, size = static_cast<int>(comm->sockets.size());
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  const sockaddr_un own = address_of(id, rank);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) || listen(listener, size))
    misused("cannot listen");
  for (int peer = 0; peer < rank; ++peer) {
    const sockaddr_un theirs = address_of(id, peer);
    const int link = comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
    while (connect(link, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs)) usleep(1000);
    send(link, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int later = rank + 1, peer = 0; later < size; ++later) {
    const int link = accept(listener, nullptr, nullptr);
    recv(link, &peer, sizeof peer, MSG_WAITALL);
    comm->sockets[peer] = link;
  }
  close(listener);

  int device = 0;
  cudaGetDevice(&device);
  const char* const host = getenv("NCCL_HOSTID");
  std::string card = std::to_string(device) + (host ? host : "");
  card.resize(32);
  const std::vector<std::string> devices = gather(comm, card);
  if (!devices.empty() && std::count(devices.begin(), devices.end(), devices[rank]) > 1) {
    comm->error = kInvalidUsage;
  }
}

Result ncclCommInitRankConfig(Comm* made, int size, UniqueId id, int rank, Config* config) {
  const Comm comm = *made = keep(new CommObject{rank, std::vector<int>(size, -1)});
  comm->blocks = !config || config->blocking != 0;
  if (!comm->blocks && number("nccl is old", 0))
    misused("before 2.27, only calls that block are safe");
  number("nccl communicators", 1);
  return after_connecting(comm, "nccl cannot connect", [=] { connect_to_peers(comm, id); });
}

Result ncclCommInitRank(Comm* made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

Result ncclCommGetAsyncError(Comm comm, Result* error) {
  if (comm->aborted) misused("a call on an aborted communicator");
  return *error = comm->is_in_progress ? Result{7} : comm->error.load(), Result::Success;
}

Result ncclCommFinalize(Comm comm) {
  return after_connecting(comm, "nccl cannot finalize", [] { number("nccl finalizations", 1); });
}

Result ncclCommDestroy(Comm comm) {
  if (comm->callers > 0) misused("a communicator is freed during a call on it");
  comm->aborted = true;
  int callers = 0;
  cudaGetDevice(&callers);
  cudaSetDevice(callers);  // as NCCL does after visiting its own GPU, which opens a context
  number("nccl communicators", -1);
  return Result::Success;
}

Result ncclCommAbort(Comm comm) {
  number("nccl aborts", 1);
  const Result result = ncclCommDestroy(comm);
  while (number("nccl's abort hangs", 0)) usleep(5000);
  return result;
}

Result ncclAllReduce(const void* input, void* output, size_t count, Type type, Op op, Comm comm,
                     Stream stream) {
  nccl_touches(stream, output, bytes_of(count, type), true);
  return collective(comm, stream, input, bytes_of(count, type), [=](auto& all) {
    reduce(all, type, op);
    all[0].copy(on_device(output), all[0].size());
  });
}

Result ncclReduceScatter(const void* input, void* output, size_t count, Type type, Op op, Comm comm,
                         Stream stream) {
  const size_t bytes = bytes_of(count, type);
  number("nccl's unaligned blocks", bytes % 16 != 0);
  nccl_touches(stream, output, bytes, true);
  return collective(comm, stream, input, bytes * comm->sockets.size(), [=](auto& all) {
    reduce(all, type, op);
    all[0].copy(on_device(output), bytes, bytes * comm->rank);
  });
}

Result ncclAllGather(const void* input, void* output, size_t count, Type type, Comm comm,
                     Stream stream) {
  nccl_touches(stream, output, bytes_of(count, type) * comm->sockets.size(), true);
  return collective(comm, stream, input, bytes_of(count, type), [=](auto& all) {
    char* target = on_device(output);
    for (const std::string& block : all) target += block.copy(target, block.size());
  });
}

Result ncclBroadcast(const void* input, void* output, size_t count, Type type, int root, Comm comm,
                     Stream stream) {
  const bool writes = comm->rank != root || input != output;
  nccl_touches(stream, output, bytes_of(count, type), writes);
  return collective(comm, stream, input, bytes_of(count, type), [=](auto& all) {
    if (writes) all[root].copy(on_device(output), all[root].size());
  });
}

Result ncclSend(const void* input, size_t count, Type type, int peer, Comm comm, Stream stream) {
  nccl_touches(stream, input, bytes_of(count, type), false);
  number(("nccl bytes to " + std::to_string(peer)).c_str(), bytes_of(count, type));
  return add_to_group({peer, true, on_device(input), bytes_of(count, type)}, comm, stream);
}

Result ncclRecv(void* output, size_t count, Type type, int peer, Comm comm, Stream stream) {
  nccl_touches(stream, output, bytes_of(count, type), true);
  return add_to_group({peer, false, on_device(output), bytes_of(count, type)}, comm, stream);
}

Result ncclGroupStart() { return group.transfers.clear(), Result::Success; }

Result ncclGroupEnd() {
  if (group.transfers.empty()) return Result::Success;
  return launch(group.comm, group.stream,
                [comm = group.comm, transfers = group.transfers] { exchange(comm, transfers); });
}
}

}  // namespace hpcdl::nccl
