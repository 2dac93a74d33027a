#pragma once

#include <optional>
#include <vector>

#include "transport/mpi/library.h"

namespace hpcdl::mpi {

class MpiTransport : public Transport {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;
};

// A transport on a private copy of a communicator, given as its Fortran handle, or else of
// MPI_COMM_WORLD. If `ranks` are given, only they take part. The library must have been started.
std::shared_ptr<MpiTransport> connect(std::shared_ptr<Library> library,
                                      std::optional<int> communicator,
                                      const std::vector<int>& ranks);

// The rank and size in MPI_COMM_WORLD, without talking to anybody.
std::pair<int, int> place_in_world(Library& library);

}  // namespace hpcdl::mpi
