// MPI as Python sees it, and the seam for transports that are written in Python.
#include "python/bindings.h"
#include "transport/mpi/hydra.h"
#include "transport/mpi/mpi_transport.h"

namespace hpcdl::python {
namespace {

// Wraps an object that follows hpcdl.runtime.transport.Transport.
class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(py::object transport) : transport_(share(std::move(transport))) {}

  TransferPtr send(int peer, int tag, const char* data, size_t bytes) override {
    return post(Purpose::Send, peer, tag, const_cast<char*>(data), bytes);
  }

  TransferPtr receive(int peer, int tag, char* data, size_t bytes) override {
    return post(Purpose::Receive, peer, tag, data, bytes);
  }

  TransferPtr listen(int peer, int tag, char* data, size_t bytes) override {
    return post(Purpose::Listen, peer, tag, data, bytes);
  }

  bool poll() override {
    if (!state_->failed) return false;
    abort();
    throw TransportError(state_->error);
  }

  void wake_with(std::function<void()> wake) override {
    const py::gil_scoped_acquire gil;
    state_->wake = std::move(wake);
  }

  void abort() override {
    const py::gil_scoped_acquire gil;
    state_->fail("transfers were aborted");
    try {
      transport_->attr("abort")();
    } catch (py::error_already_set& error) {
      stray_ = true;
      error.discard_as_unraisable("aborting an hpcdl transport");
    }
  }

  bool has_stray_transfers() const override { return stray_; }

 private:
  enum class Purpose { Send, Receive, Listen };

  // Written under the GIL.
  struct State {
    std::function<void()> wake = [] {};
    std::string error;
    std::atomic<bool> failed{false};

    void fail(const std::string& cause) {
      if (!failed) error = cause;
      failed = true;
    }
  };

  TransferPtr post(Purpose purpose, int peer, int tag, char* data, size_t bytes) {
    // If the network has failed, a peer that sends what is listened for will notice.
    const bool sends = purpose == Purpose::Send, may_fail = purpose == Purpose::Listen;
    auto transfer = std::make_shared<Transfer>();
    const auto done = [state = state_, transfer, may_fail](const py::object& error) {
      if (error.is_none()) {
        transfer->parts_left = 0;
      } else if (!may_fail) {
        state->fail(py::str(error));
      }
      state->wake();
    };
    const py::gil_scoped_acquire gil;
    poll();
    try {
      transport_->attr(sends ? "send" : "receive")(
          peer, tag, py::memoryview::from_memory(data, static_cast<py::ssize_t>(bytes), sends),
          py::cpp_function(done, py::arg("error") = py::none()));
    } catch (const py::error_already_set& error) {
      if (!may_fail) state_->fail(py::str(error.value()));
    }
    poll();
    return transfer;
  }

  const std::shared_ptr<py::object> transport_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  std::atomic<bool> stray_{false};
};

std::vector<py::bytes> allgather(Transport& transport, int rank, int size,
                                 const std::string& mine) {
  std::vector<std::string> messages;
  run_interruptibly([&](const Interrupt& interrupt) {
    messages = allgather_messages(transport, rank, size, mine, interrupt);
  });
  return {messages.begin(), messages.end()};
}

}  // namespace

void bind_transports(py::module_& module) {
  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def(py::init([](py::object transport) -> std::shared_ptr<Transport> {
        return std::make_shared<PythonTransport>(std::move(transport));
      }))
      .def("allgather", allgather);

  py::class_<mpi::MpiTransport, Transport, std::shared_ptr<mpi::MpiTransport>>(module,
                                                                               "MpiTransport")
      .def(py::init([](std::shared_ptr<mpi::Library> library, std::optional<int> communicator,
                       const std::vector<int>& ranks) {
        const py::gil_scoped_release release;
        return mpi::connect(std::move(library), communicator, ranks);
      }))
      .def_property_readonly("rank", &mpi::MpiTransport::rank)
      .def_property_readonly("size", &mpi::MpiTransport::size);

  py::class_<mpi::Library, std::shared_ptr<mpi::Library>>(module, "MpiLibrary")
      .def(py::init<const std::string&>())
      .def_property_readonly("version", &mpi::Library::version)
      .def_property_readonly("is_open_mpi", &mpi::Library::is_open_mpi)
      .def("place_in_world", mpi::place_in_world)
      .def("start", [](const std::shared_ptr<mpi::Library>& library) {
        int level;
        {
          const py::gil_scoped_release release;
          level = library->start();
        }
        finish_at_exit(library);
        return level;
      });
  module.def("abort_hydra_job", mpi::abort_hydra_job, py::call_guard<py::gil_scoped_release>());
}

}  // namespace hpcdl::python
