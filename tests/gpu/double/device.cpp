// A GPU on the CPU that punishes what a real one punishes. Its memory faults when the host touches
// it, and when a stream does after it was freed. Each stream is a thread that runs late.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "cuda_runtime.h"

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock;

struct SimulatedStream {
  explicit SimulatedStream(int device, bool is_hpcdls) : device(device), is_hpcdls(is_hpcdls) {
    std::thread([this] { run(); }).detach();
  }

  void add(std::function<void()> work) {
    const std::lock_guard lock(mutex);
    queue.emplace_back(Time::now() + 100us, std::move(work));
    changed.notify_one();
  }

  void synchronize() {
    const auto reached = std::make_shared<std::promise<void>>();
    add([reached] { reached->set_value(); });
    reached->get_future().wait();
  }

  void run() {
    for (;;) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !queue.empty(); });
      const auto [due, work] = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      std::this_thread::sleep_until(due);
      work();
    }
  }

  const int device;
  const bool is_hpcdls;
  std::atomic<bool> capturing{false};
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<Time::time_point, std::function<void()>>> queue;
};

struct SimulatedEvent {
  std::shared_future<void> latest_record;
};

namespace {

constexpr int kDevices = 8;
constexpr size_t kArenaBytes = size_t{1} << 38;
constexpr size_t kPage = 1 << 16;

struct Machine {
  static char* reserve() {
    return static_cast<char*>(
        mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
  char* const addresses = reserve();  // what programs get; never accessible
  char* const contents = reserve();

  std::mutex mutex;
  size_t used = 0;
  std::map<void*, size_t> sizes;
  std::set<cudaStream_t> streams;
  std::map<int, cudaStream_t> default_streams;
  std::map<std::string, long> numbers;  // counters and switches
};
Machine& machine = *new Machine;  // outlives the streams' threads

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

long count(const std::string& name, long change = 0) {
  const std::lock_guard lock(machine.mutex);
  return machine.numbers[name] += change;
}

cudaStream_t resolve(cudaStream_t stream) {
  if (stream) return stream;
  const std::lock_guard lock(machine.mutex);
  cudaStream_t& found = machine.default_streams[current_device];
  if (!found) machine.streams.insert(found = new SimulatedStream(current_device, false));
  return found;
}

void synchronize_device() {
  count("device synchronisations", 1);
  std::unique_lock lock(machine.mutex);
  const std::set<cudaStream_t> streams = machine.streams;
  lock.unlock();
  for (cudaStream_t stream : streams) stream->synchronize();
}

// Fresh memory holds NaNs.
cudaError_t allocate(void** address, size_t bytes, char* base) {
  bytes = (bytes + kPage - 1) / kPage * kPage;
  count("allocations", 1);
  count("bytes", static_cast<long>(bytes));
  const std::lock_guard lock(machine.mutex);
  const size_t offset = std::exchange(machine.used, machine.used + bytes + kPage);
  mprotect(machine.contents + offset, bytes, PROT_READ | PROT_WRITE);
  std::memset(machine.contents + offset, 0xff, bytes);
  machine.sizes[*address = base + offset] = bytes;
  return cudaSuccess;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  stream = resolve(stream);
  if (stream->is_hpcdls && count("hpcdl's stream is slow"))
    stream->add([] { std::this_thread::sleep_for(100ms); });
  stream->add(std::move(work));
}

void rebase(void* argument, size_t bytes) {
  for (char *word = static_cast<char*>(argument), *end = word + bytes; word + 8 <= end; word += 8) {
    char* address;
    std::memcpy(&address, word, 8);
    address = behind(address);
    std::memcpy(word, &address, 8);
  }
}

void launch_grid(cudaStream_t stream, unsigned blocks, unsigned threads,
                 std::function<void()> thread) {
  if (resolve(stream)->device != current_device) last_error = cudaErrorInvalidDevice;
  count("kernels", 1);
  enqueue(stream, [=] {
    if (count("illegal access")) return;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = threads; threadIdx.x-- > 0;) thread();
    }
  });
}

extern "C" {

char* behind(const void* address) {
  const size_t offset =
      reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(machine.addresses);
  return offset < kArenaBytes ? machine.contents + offset
                              : static_cast<char*>(const_cast<void*>(address));
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "an illegal memory access";
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= kDevices) return cudaErrorInvalidDevice;
  return current_device = index, cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index) {
  return std::snprintf(text, length, "0000:%02x:00.0", index), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = -1, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  const std::lock_guard lock(machine.mutex);
  machine.streams.insert(*stream = new SimulatedStream(current_device, priority < 0));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone,
         cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (count(resolve(stream)->is_hpcdls ? "drop waits for inputs" : "drop waits for results"))
    return cudaSuccess;
  if (count("the host is the framework's stream") && !resolve(stream)->is_hpcdls)
    event->latest_record.wait();
  enqueue(stream, [record = event->latest_record] { record.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  count("events", 1);
  return *event = new SimulatedEvent, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  count("events", -1);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (count("illegal access")) return cudaErrorIllegalAddress;
  if (resolve(stream)->device != current_device) return cudaErrorInvalidDevice;
  const auto reached = std::make_shared<std::promise<void>>();
  event->latest_record = reached->get_future();
  enqueue(stream, [reached] { reached->set_value(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  count("event queries", 1);
  if (count("illegal access")) return cudaErrorIllegalAddress;
  return event->latest_record.wait_for(0s) == std::future_status::ready ? cudaSuccess
                                                                        : cudaErrorNotReady;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(address, bytes, machine.addresses);
}
cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return allocate(address, bytes, machine.contents);
}
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaFree(void* address) {
  synchronize_device();
  std::unique_lock lock(machine.mutex);
  const size_t bytes = machine.sizes.extract(address).mapped();
  lock.unlock();
  count("bytes", -static_cast<long>(bytes));
  madvise(behind(address), bytes, MADV_DONTNEED);
  mprotect(behind(address), bytes, PROT_NONE);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, int,
                            cudaStream_t stream) {
  enqueue(stream, [=] { std::memmove(behind(target), behind(source), bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { std::memset(behind(target), value, bytes); });
  return cudaSuccess;
}

// What the tests use besides.

long number(const char* name, long change) { return count(name, change); }
void synchronize(cudaStream_t stream) { resolve(stream)->synchronize(); }
void begin_capture(cudaStream_t stream) { stream->capturing = true; }

void upload(void* target, const char* source, size_t bytes, cudaStream_t stream) {
  enqueue(stream,
          [target, data = std::string(source, bytes)] { data.copy(behind(target), data.size()); });
}

// A long kernel, which runs until the switch is on or the time is up.
void occupy(cudaStream_t stream, const char* until, long milliseconds) {
  enqueue(stream, [name = std::string(until), milliseconds] {
    const auto end = Time::now() + std::chrono::milliseconds(milliseconds);
    while (!count(name) && Time::now() < end) std::this_thread::sleep_for(1ms);
  });
}
}
