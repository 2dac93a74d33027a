// A group of tensors, read through DLPack's C exchange API. A step may have thousands of gradients,
// and asking Python about each would take longer than reducing it.
#pragma once

#include "python/bindings.h"

namespace hpcdl::python {

// Real, contiguous and on one device. The caller keeps them alive, and where they are.
struct PlainTensors {
  std::vector<Tensor> tensors;        // each works in place
  py::object framework = py::none();  // for a GPU's, the front end sets these
  int gpu = 0;

  PlainTensors() = default;
  PlainTensors(PlainTensors&&) = default;

  // Nothing unless all are plain and of exactly these types, the first of which has the API.
  static std::optional<PlainTensors> read(const py::list& objects, const py::tuple& types);

  bool overlap() const;
};

}  // namespace hpcdl::python
