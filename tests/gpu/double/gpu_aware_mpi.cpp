// Makes the real MPICH aware of the simulated device, through MPI's profiling interface.
#include <mpi.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>

#include "cuda_runtime.h"

extern "C" long number(const char* name, long change);

namespace {

// Sends that count as complete, and leave only during a later call.
struct Queued {
  std::chrono::steady_clock::time_point due;
  std::string data;
  int peer, tag;
  MPI_Comm comm;
};
std::list<Queued> queued, sent;

void send_what_is_due() {
  while (!queued.empty() && queued.front().due < std::chrono::steady_clock::now()) {
    sent.splice(sent.begin(), queued, queued.begin());
    auto& [due, data, peer, tag, comm] = sent.front();
    MPI_Request request;
    PMPI_Isend(data.data(), static_cast<int>(data.size()), MPI_BYTE, peer, tag, comm, &request);
    PMPI_Request_free(&request);
  }
}

int size_of(MPI_Comm comm) {
  int size = 0;
  return PMPI_Comm_size(comm, &size), size;
}

size_t sum_of(const int* counts, MPI_Comm comm) {
  size_t sum = 0;
  for (int member = 0; member < size_of(comm); ++member) sum += counts[member];
  return sum;
}

// Where a collective finds its buffer.
char* use(const char* call, const void* data, size_t count, MPI_Datatype type, bool writes) {
  int unit = 0;
  PMPI_Type_size(type, &unit);
  if (writes && behind(data) != data) number((call + std::string(" on the device")).c_str(), 1);
  touch_by_mpi(data, count * unit, writes);
  return behind(data);
}

}  // namespace

extern "C" {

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
  touch_by_mpi(data, count, false);
  if (number("mpi queues its sends", 0) || !queued.empty()) {
    const auto due = (queued.empty() ? std::chrono::steady_clock::now() : queued.back().due) +
                     std::chrono::milliseconds(100);
    queued.push_back({due, std::string(behind(data), count), peer, tag, comm});
    peer = MPI_PROC_NULL;
  }
  return PMPI_Isend(behind(data), count, type, peer, tag, comm, request);
}

int MPI_Testsome(int count, MPI_Request* requests, int* done, int* indices, MPI_Status* statuses) {
  int device = 0;
  cudaGetDevice(&device);
  number("mpi polls on gpu 0", device == 0);
  send_what_is_due();
  return PMPI_Testsome(count, requests, done, indices, statuses);
}

int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int* found, MPI_Status* status) {
  send_what_is_due();
  return PMPI_Iprobe(peer, tag, comm, found, status);
}

int MPI_Allreduce(const void* input, void* output, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  return PMPI_Allreduce(input, use("MPI_Allreduce", output, count, type, true), count, type, op,
                        comm);
}

int MPI_Bcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  return PMPI_Bcast(use("MPI_Bcast", data, count, type, true), count, type, root, comm);
}

int MPI_Reduce_scatter_block(const void* input, void* output, int count, MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm) {
  return PMPI_Reduce_scatter_block(use("", input, count * size_of(comm), type, false),
                                   use("MPI_Reduce_scatter_block", output, count, type, true),
                                   count, type, op, comm);
}

int MPI_Reduce_scatter(const void* input, void* output, const int* counts, MPI_Datatype type,
                       MPI_Op op, MPI_Comm comm) {
  int rank = 0;
  PMPI_Comm_rank(comm, &rank);
  return PMPI_Reduce_scatter(use("", input, sum_of(counts, comm), type, false),
                             use("MPI_Reduce_scatter", output, counts[rank], type, true), counts,
                             type, op, comm);
}

int MPI_Allgather(const void* input, int given, MPI_Datatype given_type, void* output, int count,
                  MPI_Datatype type, MPI_Comm comm) {
  return PMPI_Allgather(input, given, given_type,
                        use("MPI_Allgather", output, count * size_of(comm), type, true), count,
                        type, comm);
}

int MPI_Allgatherv(const void* input, int given, MPI_Datatype given_type, void* output,
                   const int* counts, const int* starts, MPI_Datatype type, MPI_Comm comm) {
  return PMPI_Allgatherv(input, given, given_type,
                         use("MPI_Allgatherv", output, sum_of(counts, comm), type, true), counts,
                         starts, type, comm);
}

int MPI_Alltoall(const void* input, int given, MPI_Datatype given_type, void* output, int count,
                 MPI_Datatype type, MPI_Comm comm) {
  return PMPI_Alltoall(use("", input, given * size_of(comm), given_type, false), given, given_type,
                       use("MPI_Alltoall", output, count * size_of(comm), type, true), count, type,
                       comm);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  touch_by_mpi(data, count, true);
  return PMPI_Irecv(behind(data), count, type, peer, tag, comm, request);
}
}
