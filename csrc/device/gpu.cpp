#include "device/gpu.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "common/buffer.h"

namespace hpcdl {

std::shared_ptr<DeviceRuntime> load_device_runtime(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const create = library ? dlsym(library, "hpcdl_device_runtime") : nullptr;
  if (!create) throw std::runtime_error(dlerror());
  return std::shared_ptr<DeviceRuntime>(
      reinterpret_cast<decltype(&hpcdl_device_runtime)>(create)());
}

Gpu::Scope::Scope(const Gpu& gpu) : runtime_(*gpu.runtime_) {
  if (std::this_thread::get_id() == gpu.program_thread_) {
    const int current = runtime_.current_device();
    if (current == gpu.index_) return;
    restore_ = current;
  }
  runtime_.set_device(gpu.index_);
}

Gpu::Scope::~Scope() {
  try {
    if (restore_ >= 0) runtime_.set_device(restore_);
  } catch (const std::runtime_error&) {
    // The GPU has failed, and the next call on it says so.
  }
}

Gpu::Event::~Event() {
  const std::lock_guard lock(gpu_->mutex_);
  gpu_->spare_events_.push_back(handle_);
}

bool Gpu::Event::has_happened() {
  if (!happened_ && gpu_->enter()->has_happened(handle_)) happened_ = true;
  return happened_;
}

void Gpu::Event::precede(Stream stream) {
  if (!happened_) gpu_->enter()->wait(stream, handle_);
}

Gpu::Gpu(std::shared_ptr<DeviceRuntime> runtime, int index, std::thread::id program_thread,
         std::function<void()> free_cache)
    : runtime_(std::move(runtime)),
      index_(index),
      program_thread_(program_thread),
      free_cache_(std::move(free_cache)) {
  enter()->load_kernels();
}

Gpu::~Gpu() {
  for (void* event : spare_events_) runtime_->destroy_event(event);
  for (const Stream stream : streams_) runtime_->destroy_stream(stream);
}

Stream Gpu::take_stream() {
  const std::lock_guard lock(mutex_);
  if (spare_streams_.empty()) return streams_.emplace_back(enter()->create_stream());
  const Stream stream = spare_streams_.back();
  spare_streams_.pop_back();
  return stream;
}

void Gpu::give_back(Stream stream) {
  const std::lock_guard lock(mutex_);
  spare_streams_.push_back(stream);
}

std::vector<Gpu::EventPtr> Gpu::record_own_streams() {
  std::unique_lock lock(mutex_);
  const std::vector<Stream> streams = streams_;
  lock.unlock();
  std::vector<EventPtr> events;
  for (const Stream stream : streams) events.push_back(record(stream));
  return events;
}

Gpu::EventPtr Gpu::record(Stream stream) {
  const Scope runtime(*this);
  void* handle = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (!spare_events_.empty()) {
      handle = spare_events_.back();
      spare_events_.pop_back();
    }
  }
  if (!handle) handle = runtime->create_event();
  auto event = std::make_shared<Event>(shared_from_this(), handle);
  runtime->record(handle, stream);
  return event;
}

char* Gpu::allocate(size_t bytes, bool pinned) {
  const Scope runtime(*this);
  try {
    return runtime->allocate(bytes, pinned);
  } catch (const std::runtime_error&) {
    if (pinned || !free_cache_) throw;
  }
  free_cache_();
  return runtime->allocate(bytes, pinned);
}

GpuBuffer::~GpuBuffer() {
  try {
    release();
  } catch (const std::runtime_error&) {
    // The GPU has failed, or its runtime is shutting down.
  }
}

void GpuBuffer::release() {
  char* const data = std::exchange(data_, nullptr);
  if (!data) return;
  if (kind_ != Kind::NeverFreed) return gpu_.enter()->release(data, kind_ == Kind::Pinned);
  for (const Gpu::EventPtr& idle : gpu_.record_own_streams()) {
    while (!idle->has_happened()) std::this_thread::yield();
  }
  gpu_.spare_memory().add(gpu_.index(), size_, data);
}

char* GpuBuffer::at_least(size_t bytes) {
  constexpr size_t kUnit = 2 << 20;  // the driver's page
  if (data_ && bytes <= size_) return data_;
  release();
  size_ = round_up(std::max({bytes, size_ + size_ / 2, kUnit}), kUnit);
  if (kind_ == Kind::NeverFreed) data_ = gpu_.spare_memory().take(gpu_.index(), size_);
  return data_ ? data_ : data_ = gpu_.allocate(size_, kind_ == Kind::Pinned);
}

}  // namespace hpcdl
