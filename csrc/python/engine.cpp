#include "python/bindings.h"
#include "python/gpu.h"

namespace hpcdl::python {
namespace {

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

template <class T>
T item(py::handle tuple, py::ssize_t index) {
  return py::handle(PyTuple_GET_ITEM(tuple.ptr(), index)).cast<T>();
}

// From (input address, output address, dtype code, shape, GPU framework or 0, GPU index).
Tensor tensor_from(py::handle description, const Context& context,
                   std::optional<GpuTensors>& on_gpu) {
  if (!PyTuple_Check(description.ptr()) || PyTuple_GET_SIZE(description.ptr()) != 6 ||
      !PyTuple_Check(PyTuple_GET_ITEM(description.ptr(), 3))) {
    throw py::type_error("not a tensor description");
  }
  Tensor tensor;
  tensor.input = reinterpret_cast<const char*>(item<uintptr_t>(description, 0));
  tensor.output = reinterpret_cast<char*>(item<uintptr_t>(description, 1));
  tensor.dtype = static_cast<DType>(item<uint8_t>(description, 2));
  const auto shape = item<py::handle>(description, 3);
  tensor.shape.resize(PyTuple_GET_SIZE(shape.ptr()));
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    tensor.shape[axis] = item<int64_t>(shape, axis);
  }
  const auto framework = item<py::handle>(description, 4);
  if (PyLong_Check(framework.ptr())) return tensor;
  if (!context.gpu()) throw py::value_error("the engine has been given no GPU");
  tensor.device = {context.gpu()->options.type, item<int>(description, 5)};
  if (!on_gpu) on_gpu.emplace(framework, tensor.device.index);
  return tensor;
}

// Destroying an engine joins threads that may need the GIL.
struct DeleteWithoutGil {
  void operator()(Engine* engine) const {
    const py::gil_scoped_release release;
    engine->shutdown();
    if (engine->context()->has_stray_transfers() || engine->is_driven_by_this_thread()) return;
    delete engine;
  }
};
using EnginePtr = std::unique_ptr<Engine, DeleteWithoutGil>;

EnginePtr make_engine(int rank, std::vector<int> node_of_rank, std::vector<std::string> hosts,
                      std::shared_ptr<SharedFile> memory, std::shared_ptr<Transport> network,
                      const std::map<int, int>& sockets, size_t chunk_bytes, size_t cache_capacity,
                      int stall_warning_seconds, int stall_shutdown_seconds) {
  EngineOptions options;
  options.rank = rank;
  options.node_of_rank = std::move(node_of_rank);
  options.hosts = std::move(hosts);
  options.memory = std::move(memory);
  options.network = std::move(network);
  for (const auto& [peer, socket] : sockets) options.links.push_back({socket, peer});
  options.chunk_bytes = chunk_bytes;
  options.cache_capacity = cache_capacity;
  options.stall_limits = {std::chrono::seconds(stall_warning_seconds),
                          std::chrono::seconds(stall_shutdown_seconds)};
  options.locate_program = locator_of_this_thread();
  return EnginePtr(new Engine(std::move(options)));
}

// Numbers stand for the enums, since pybind11's cost more than a small collective.
py::object submit(Engine& engine, const ProcessSet& set, uint8_t kind, uint8_t urgency,
                  std::optional<std::string> name, const py::list& tensors, py::object keep_alive,
                  uint8_t op, double prescale, double postscale, int peer, int64_t tag,
                  const py::object& splits, const py::object& on_done) {
  auto operation = std::make_shared<Operation>();
  operation->kind = static_cast<Kind>(kind);
  operation->name = std::move(name);
  operation->tensors.reserve(tensors.size());
  std::optional<GpuTensors> on_gpu;
  for (const py::handle tensor : tensors)
    operation->tensors.push_back(tensor_from(tensor, *engine.context(), on_gpu));
  if (on_gpu) operation->gpu = on_gpu->work();
  operation->op = static_cast<ReduceOp>(op);
  operation->prescale = prescale;
  operation->postscale = postscale;
  operation->peer = peer;
  operation->tag = tag;
  if (!splits.is_none()) operation->splits = splits.cast<std::vector<int64_t>>();
  if (!on_done.is_none()) {
    operation->on_done = [callback = share(on_done)](Operation&) {
      const py::gil_scoped_acquire gil;
      try {
        (*callback)();
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("an hpcdl completion callback");
      }
    };
  }
  PythonHandle handle(engine.submit(set, std::move(operation), static_cast<Urgency>(urgency)),
                      engine.context(), std::move(keep_alive), std::move(on_gpu));
  if (static_cast<Urgency>(urgency) == Urgency::Blocking) {
    handle.wait();
    const Kind done = handle.handle.operation->kind;
    if (done != Kind::Allgather && done != Kind::Alltoall && done != Kind::Join) return py::none();
  }
  return py::cast(std::move(handle));
}

void stop(Engine& engine, const std::string& event, bool everyone) {
  {
    const py::gil_scoped_release release;
    everyone ? engine.abort(event) : engine.shutdown(event);
  }
  relay_until_exit(engine.context()->membership);
}

py::dict counters_of(Engine& engine) {
  const Context& context = *engine.context();
  return py::dict(py::arg("rounds") = context.counters.rounds.load(),
                  py::arg("ballot_bytes") = context.counters.ballot_bytes.load(),
                  py::arg("passes") = context.counters.passes.load(),
                  py::arg("network_bytes") = context.router.network_bytes());
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<SharedFile, std::shared_ptr<SharedFile>>(module, "SharedFile")
      .def(py::init<>())
      .def(py::init<int>())
      .def_property_readonly("descriptor", &SharedFile::descriptor);

  py::class_<SetLane, ProcessSet>(module, "SetLane")
      .def_property_readonly("gpu_route", [](const SetLane& set) {
        return kGpuRouteNames[static_cast<size_t>(set.gpu_route())];
      });

  py::class_<Buffer>(module, "Buffer", py::buffer_protocol()).def_buffer([](Buffer& buffer) {
    return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()),
                           static_cast<py::ssize_t>(buffer.size()));
  });

  py::class_<PythonHandle>(module, "Handle")
      .def("wait", &PythonHandle::wait)
      .def("poll", [](const PythonHandle& self) { return self.handle.poll(); })
      .def("failed",
           [](const PythonHandle& self) { return self.handle.operation->failure.has_value(); })
      .def("take_result",
           [](const PythonHandle& self, size_t index) {
             Tensor& tensor = self.handle.operation->tensors.at(index);
             return py::make_tuple(tensor.is_on_gpu() ? self.on_gpu->result(index)
                                                      : py::cast(std::move(tensor.result)),
                                   tensor.result_rows);
           })
      .def("received_splits",
           [](const PythonHandle& self) { return self.handle.operation->received_splits; })
      .def("last_joined",
           [](const PythonHandle& self) { return self.handle.operation->last_joined; });

  py::class_<Engine, EnginePtr>(module, "Engine")
      .def(py::init(&make_engine), py::arg("rank"), py::arg("node_of_rank"), py::arg("hosts"),
           py::arg("memory"), py::arg("network"), py::arg("sockets"), py::arg("chunk_bytes"),
           py::arg("cache_capacity"), py::arg("stall_warning_seconds") = 0,
           py::arg("stall_shutdown_seconds") = 0)
      .def("submit", submit)
      .def("add_set",
           [](Engine& engine, const std::vector<int>& ranks) {
             ProcessSet set;
             run_interruptibly([&](const Interrupt& stop) { set = engine.add_set(ranks, stop); });
             return set;
           })
      .def("remove_set",
           [](Engine& engine, const ProcessSet& set) {
             run_interruptibly([&](const Interrupt& stop) { engine.remove_set(set, stop); });
           })
      .def("wait_or_give_way",
           [](Engine& engine, const ProcessSet& set, const PythonHandle& self) {
             bool done = self.handle.operation->done;
             if (done) return true;
             run_interruptibly([&](const Interrupt& stop) {
               done = engine.wait_or_give_way(set, self.handle, stop);
             });
             return done;
           })
      .def("use_gpu", use_gpu, py::arg("runtime"), py::arg("is_rocm"), py::arg("index"),
           py::arg("route"), py::arg("nccl"), py::arg("gpu_aware_network"), py::arg("window_bytes"),
           py::arg("nccl_timeout_seconds"), py::arg("on_spoiled_results"))
      .def("stop", stop)
      .def("counters", counters_of)
      .def("disown_after_fork", [](const py::object& self) {
        // Its threads do not exist here and its memory is the parent's, so it is never destroyed.
        self.inc_ref();
        self.cast<Engine&>().context()->membership->side_channel().close_inherited_sockets();
      });
}

}  // namespace hpcdl::python
