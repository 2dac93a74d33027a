// Makes the real MPICH aware of the simulated device, through MPI's profiling interface.
#include <mpi.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

extern "C" {

long number(const char* name, long change);

int MPIX_Query_cuda_support() { return 1; }

int MPI_Get_library_version(char* text, int* length) {
  const char* const disguise = std::getenv("TEST_MPI_VERSION");
  if (!disguise) return PMPI_Get_library_version(text, length);
  *length = std::sprintf(text, "%s", disguise);
  return MPI_SUCCESS;
}

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  number("mpi sends from the device", behind(data) != data);
  touch_from_host(data, count, false, "MPI");
  return PMPI_Isend(behind(data), count, type, peer, tag, comm, request);
}

int MPI_Testsome(int count, MPI_Request* requests, int* done, int* indices, MPI_Status* statuses) {
  int device = 0;
  cudaGetDevice(&device);
  number("mpi polls on gpu 0", device == 0);
  return PMPI_Testsome(count, requests, done, indices, statuses);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  touch_from_host(data, count, true, "MPI");
  return PMPI_Irecv(behind(data), count, type, peer, tag, comm, request);
}
}
