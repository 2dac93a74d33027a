#include <unistd.h>

#include <system_error>

#include "python/bindings.h"
#include "python/handle.h"

namespace hpcdl::python {
namespace {

// Destroying an engine joins threads that may need the GIL, and that a forked child does not have.
struct DeleteWithoutGil {
  pid_t maker = getpid();

  void operator()(Engine* engine) const {
    if (getpid() != maker) return;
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
                      int stall_warning_seconds, int stall_shutdown_seconds, int stall_idle_seconds,
                      const std::vector<std::tuple<int, size_t, size_t>>& mpi_ranges,
                      bool forces_mpi, bool links_reach_everyone) {
  EngineOptions options;
  options.rank = rank;
  options.node_of_rank = std::move(node_of_rank);
  options.hosts = std::move(hosts);
  options.memory = std::move(memory);
  options.network = std::move(network);
  for (const auto& [peer, socket] : sockets) options.links.push_back({socket, peer});
  options.links_reach_everyone = links_reach_everyone;
  options.chunk_bytes = chunk_bytes;
  options.cache_capacity = cache_capacity;
  for (const auto& [kind, least, end] : mpi_ranges) {
    options.mpi_table.ranges.push_back({static_cast<Kind>(kind), least, end});
  }
  options.mpi_table.is_forced = forces_mpi;
  options.stall_limits = {std::chrono::seconds(stall_warning_seconds),
                          std::chrono::seconds(stall_shutdown_seconds),
                          std::chrono::seconds(stall_idle_seconds)};
  options.read_stack = stack_reader_of_this_thread(
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>());
  return EnginePtr(new Engine(std::move(options)));
}

void stop(Engine& engine, const std::string& event, bool everyone) {
  {
    const py::gil_scoped_release release;
    everyone ? engine.abort(event) : engine.shutdown(event);
  }
  relay_until_exit(engine.context()->membership);
}

void start_timeline(Engine& engine, const std::string& path, bool mark_cycles,
                    const std::string& network) {
  try {
    const py::gil_scoped_release release;
    engine.context()->timeline.start({path, mark_cycles, network});
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

py::dict counters_of(Engine& engine) {
  const Context& context = *engine.context();
  return py::dict(py::arg("rounds") = context.counters.rounds.load(),
                  py::arg("extra_rounds") = context.counters.extra_rounds.load(),
                  py::arg("request_bytes") = context.counters.request_bytes.load(),
                  py::arg("passes") = context.counters.passes.load(),
                  py::arg("network_bytes") = context.router.network_bytes());
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<SharedFile, std::shared_ptr<SharedFile>>(module, "SharedFile")
      .def(py::init<>())
      .def(py::init<int>())
      .def_property_readonly("descriptor", &SharedFile::descriptor);

  py::class_<CollectiveQueue, ProcessSet>(module, "CollectiveQueue")
      .def_property_readonly("gpu_route", [](const CollectiveQueue& set) {
        return kGpuRouteNames[static_cast<size_t>(set.gpu_route())];
      });

  py::class_<Buffer>(module, "Buffer", py::buffer_protocol()).def_buffer([](Buffer& buffer) {
    return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()),
                           static_cast<py::ssize_t>(buffer.size()));
  });

  py::class_<PythonHandle>(module, "Handle")
      .def("wait", &PythonHandle::wait)
      .def("is_in_timeline",
           [](PythonHandle& self) { return self.context->timeline.is_recording(); })
      .def("note_blocked",
           [](PythonHandle& self) {
             self.context->timeline.note_blocked_on(*self.handle.operation);
           })
      .def("poll", &PythonHandle::poll)
      .def("call_when_done",
           [](const PythonHandle& self, const py::object& on_done) {
             auto callback = callback_from(on_done);
             return self.handle.queue->call_when_done(*self.handle.operation, callback);
           })
      .def_property_readonly("serial",
                             [](const PythonHandle& self) { return self.handle.operation->serial; })
      .def("succeeded",
           [](const PythonHandle& self) {
             return self.handle.operation->done && !self.handle.operation->failure;
           })
      .def("amend",
           [](const PythonHandle& self, std::string_view input) {
             return self.handle.queue->amend(*self.handle.operation, input);
           })
      .def("joined_ranks",
           [](const PythonHandle& self) { return self.handle.operation->joined_ranks; })
      .def("hand_over_gpu_tensors",
           [](PythonHandle& self) -> py::object {
             return self.on_gpu ? self.on_gpu->hand_over(self.keep_alive) : py::none();
           })
      .def("take_result",
           [](const PythonHandle& self, size_t index) {
             Tensor& tensor = self.handle.operation->tensors.at(index);
             return py::make_tuple(tensor.is_on_gpu() ? self.on_gpu->result(index)
                                                      : py::cast(std::move(tensor.result)),
                                   tensor.result_rows);
           })
      .def("received_splits",
           [](const PythonHandle& self) { return self.handle.operation->received_splits; })
      .def("peer", [](const PythonHandle& self) { return self.handle.operation->current_peer(); })
      .def("last_joined",
           [](const PythonHandle& self) { return self.handle.operation->last_joined; });

  py::class_<Engine, EnginePtr>(module, "Engine")
      .def(py::init(&make_engine), py::arg("rank"), py::arg("node_of_rank"), py::arg("hosts"),
           py::arg("memory"), py::arg("network"), py::arg("sockets"), py::arg("chunk_bytes"),
           py::arg("cache_capacity"), py::arg("stall_warning_seconds") = 0,
           py::arg("stall_shutdown_seconds") = 0, py::arg("stall_idle_seconds") = 0,
           py::arg("mpi_ranges") = py::list(), py::arg("forces_mpi") = false,
           py::arg("links_reach_everyone") = true)
      .def(
          "add_set",
          [](Engine& engine, const std::vector<int>& ranks, double timeout_seconds) {
            const auto timeout = duration_from(timeout_seconds);
            ProcessSet set;
            run_interruptibly(
                [&](const Interrupt& stop) { set = engine.add_set(ranks, stop, timeout); });
            return set;
          },
          py::arg("ranks"), py::arg("timeout_seconds") = 0)
      .def("set_timeout", [](Engine& engine, const ProcessSet& set,
                             double seconds) { engine.set_timeout(set, duration_from(seconds)); })
      .def("conflicts_with",
           [](Engine& engine, const py::object& layout, bool writes) {
             std::vector<uint64_t> serials;
             engine.context()->claims.for_each_conflict(
                 footprint_from(layout), writes,
                 [&](const Operation& other) { serials.push_back(other.serial); });
             return serials;
           })
      .def("remove_set",
           [](Engine& engine, const ProcessSet& set) {
             run_interruptibly([&](const Interrupt& stop) { engine.remove_set(set, stop); });
           })
      .def("wait_or_give_way",
           [](Engine& engine, const std::vector<const PythonHandle*>& given) {
             std::vector<Handle> handles;
             for (const PythonHandle* each : given) handles.push_back(each->handle);
             bool done = false;
             run_interruptibly(
                 [&](const Interrupt& stop) { done = engine.wait_or_give_way(handles, stop); });
             return done;
           })
      .def("set_autograd_thread",
           [](Engine& engine) { engine.context()->autograd_thread = std::this_thread::get_id(); })
      .def("stop", stop)
      .def("raise_if_stopped",
           [](Engine& engine, const std::string& activity) {
             const auto cause = engine.context()->membership->own_failure();
             if (cause) throw cause->of(activity);
           })
      .def(
          "activity",
          [](Engine& self) {
            return std::pair(self.context()->recent_operations->count(), self.is_awaited());
          },
          py::call_guard<py::gil_scoped_release>())
      .def("counters", counters_of)
      .def("disown_after_fork", [](Engine& engine) {
        engine.context()->membership->side_channel().close_inherited_sockets();
      });
  bind_submit(module.attr("Engine"));

  module.def("start_timeline", start_timeline);
  module.def(
      "stop_timeline", [](Engine& engine) { engine.context()->timeline.stop(); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace hpcdl::python
