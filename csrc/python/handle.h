#pragma once

#include "python/gpu.h"

namespace hpcdl::python {

// From (address, bytes of an element, shape, strides in bytes).
Footprint footprint_from(py::handle layout);

inline Clock::duration duration_from(double seconds) {
  return std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds));
}

std::function<void(Operation&)> callback_from(py::handle on_done);

// A handle, and the Python objects whose memory its operation uses.
struct PythonHandle {
  Handle handle;
  std::shared_ptr<Context> context;
  py::object keep_alive;
  std::optional<GpuTensors> on_gpu;
  Claims::Held claims;

  PythonHandle(PythonHandle&&) = default;

  ~PythonHandle() {
    claims.release();
    if (!keep_alive) return;
    if (on_gpu) keep_alive = on_gpu->with_own_objects(keep_alive);
    if (!handle.operation->done || context->has_stray_transfers()) {
      keep_alive.release();
    } else if (on_gpu) {
      on_gpu->release_when_unused(*context->gpu(), *handle.operation, std::move(keep_alive));
    }
  }

  bool poll() {
    const bool done = handle.poll();
    if (done) claims.release();
    return done;
  }

  void wait() {
    try {
      if (handle.operation->done) {
        handle.wait();
      } else {
        run_interruptibly([&](const Interrupt& interrupt) { handle.wait(interrupt); });
      }
    } catch (const std::exception&) {
      if (handle.operation->done) claims.release();
      throw;
    }
    claims.release();
    if (on_gpu) on_gpu->order_consumer(*handle.operation);
  }
};

}  // namespace hpcdl::python
