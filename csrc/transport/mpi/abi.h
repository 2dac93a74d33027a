// The two binary interfaces of MPI, as far as hpcdl uses them. abi_check.cpp compares these values
// with a real mpi.h.
#pragma once

#include <cstdint>

namespace hpcdl::mpi {

inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;
inline constexpr int kLongestText = 8192;  // of a version or an error

// MPICH, MVAPICH, Intel MPI and Cray MPICH: handles are numbers.
struct MpichAbi {
  using Handle = int;
  static constexpr Handle kWorld = 0x44000000;
  static constexpr Handle kByte = 0x4c00010d;
  static constexpr Handle kInt64 = 0x4c00083a;
  static constexpr Handle kUInt64 = 0x4c00083e;
  static constexpr Handle kFloat = 0x4c00040a;
  static constexpr Handle kDouble = 0x4c00080b;
  static constexpr Handle kSum = 0x58000003;
  static constexpr Handle kErrorsReturn = 0x54000001;
  static constexpr int kTagUpperBound = 0x64400001;
  static constexpr int kAnySource = -2;
  static constexpr intptr_t kIgnoreStatus = 1;
  static constexpr intptr_t kInPlace = -1;
};

// Open MPI: handles are the addresses of objects in the library.
struct OpenMpiAbi {
  using Handle = void*;
  static constexpr const char* kWorld = "ompi_mpi_comm_world";
  static constexpr const char* kByte = "ompi_mpi_byte";
  static constexpr const char* kInt64 = "ompi_mpi_int64_t";
  static constexpr const char* kUInt64 = "ompi_mpi_uint64_t";
  static constexpr const char* kFloat = "ompi_mpi_float";
  static constexpr const char* kDouble = "ompi_mpi_double";
  static constexpr const char* kSum = "ompi_mpi_op_sum";
  static constexpr const char* kErrorsReturn = "ompi_mpi_errors_return";
  static constexpr int kTagUpperBound = 0;
  static constexpr int kAnySource = -1;
  static constexpr intptr_t kIgnoreStatus = 0;
  static constexpr intptr_t kInPlace = 1;
};

}  // namespace hpcdl::mpi
