// The timeline's switches.
#include <system_error>

#include "python/bindings.h"

namespace hpcdl::python {
namespace {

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

}  // namespace

void bind_timeline(py::module_& module) {
  module.def("start_timeline", start_timeline);
  module.def(
      "stop_timeline", [](Engine& engine) { engine.context()->timeline.stop(); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace hpcdl::python
