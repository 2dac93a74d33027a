#pragma once

#include "python/gpu.h"

namespace hpcdl::python {

// A handle, and the Python objects whose memory its operation uses.
struct PythonHandle {
  Handle handle;
  std::shared_ptr<Context> context;
  py::object keep_alive;
  std::optional<GpuTensors> on_gpu;

  PythonHandle(Handle handle, std::shared_ptr<Context> context, py::object keep_alive,
               std::optional<GpuTensors> on_gpu)
      : handle(std::move(handle)),
        context(std::move(context)),
        keep_alive(std::move(keep_alive)),
        on_gpu(std::move(on_gpu)) {}
  PythonHandle(PythonHandle&&) = default;

  ~PythonHandle() {
    if (!keep_alive) return;
    if (on_gpu) keep_alive = on_gpu->with_own_objects(keep_alive);
    if (!handle.operation->done || context->has_stray_transfers()) {
      keep_alive.release();
    } else if (on_gpu) {
      on_gpu->release_when_unused(*context->gpu(), std::move(keep_alive));
    }
  }

  void wait() {
    if (handle.operation->done) {
      handle.wait();
    } else {
      run_interruptibly([&](const Interrupt& interrupt) { handle.wait(interrupt); });
    }
    if (on_gpu) on_gpu->order_consumer(*handle.operation);
  }
};

}  // namespace hpcdl::python
