# An option that has not been given comes from the environment: under its own name, or Horovod's.
# Afterwards HPCDL_GPU is cuda, rocm or empty.

function(default_to option value)
  if("${${option}}" STREQUAL "")
    set(${option} "${value}" PARENT_SCOPE)
  endif()
endfunction()

foreach(name GPU GPU_ARCHITECTURES GPU_HOME NCCL_HOME)
  default_to(HPCDL_${name} "$ENV{HPCDL_${name}}")
endforeach()

foreach(name ALLREDUCE OPERATIONS ALLGATHER BROADCAST ALLTOALL REDUCESCATTER)
  default_to(horovod_route "$ENV{HOROVOD_GPU_${name}}")
endforeach()
default_to(HPCDL_GPU_ROUTE "${horovod_route}")

default_to(HPCDL_GPU "$ENV{HOROVOD_GPU}")
if(NOT "$ENV{HOROVOD_ROCM_HOME}" STREQUAL "")
  default_to(HPCDL_GPU rocm)
elseif(horovod_route OR NOT "$ENV{HOROVOD_CUDA_HOME}" STREQUAL "")
  default_to(HPCDL_GPU cuda)
endif()
string(TOUPPER "${HPCDL_GPU}" vendor)
default_to(HPCDL_GPU_HOME "$ENV{HOROVOD_${vendor}_HOME}")
default_to(HPCDL_NCCL_HOME "$ENV{HOROVOD_NCCL_HOME}")

if("$ENV{HOROVOD_WITH_MPI}" AND NOT HPCDL_MPI_HOME)
  find_program(mpicc mpicc NO_CMAKE_SYSTEM_PATH)
  if(NOT mpicc)
    message(FATAL_ERROR "HOROVOD_WITH_MPI is set, but no mpicc is on the PATH. "
                        "Load the MPI's module, or give HPCDL_MPI_HOME")
  endif()
  get_filename_component(mpi_home "${mpicc}/../.." ABSOLUTE)
  # A distribution's MPI keeps its header elsewhere, and is found at run time.
  if(EXISTS "${mpi_home}/include/mpi.h")
    set(HPCDL_MPI_HOME "${mpi_home}")
  endif()
endif()

if(NOT vendor STREQUAL "ROCM")
  default_to(HPCDL_GPU_ARCHITECTURES "$ENV{HOROVOD_BUILD_CUDA_CC_LIST}")
endif()
foreach(name GPU_HOME GPU_ARCHITECTURES GPU_ROUTE)
  if(NOT HPCDL_GPU AND NOT "${HPCDL_${name}}" MATCHES "^(auto)?$")
    message(FATAL_ERROR "HPCDL_${name} is ${HPCDL_${name}}, but no GPU was named; add "
                        "HPCDL_GPU=cuda or HPCDL_GPU=rocm, or HPCDL_GPU=none for a CPU build")
  endif()
endforeach()

default_to(HPCDL_GPU none)
default_to(HPCDL_GPU_ROUTE auto)
string(TOLOWER "${HPCDL_GPU}" HPCDL_GPU)
string(TOLOWER "${HPCDL_GPU_ROUTE}" HPCDL_GPU_ROUTE)
if(NOT HPCDL_GPU MATCHES "^(cuda|rocm|none)$")
  message(FATAL_ERROR "HPCDL_GPU and HOROVOD_GPU take cuda, rocm or none, not ${HPCDL_GPU}")
endif()
if(NOT HPCDL_GPU_ROUTE MATCHES "^(auto|nccl|mpi|staged)$")
  message(FATAL_ERROR "HPCDL_GPU_ROUTE, HOROVOD_GPU_ALLREDUCE and HOROVOD_GPU_OPERATIONS take "
                      "auto, nccl, mpi or staged, not ${HPCDL_GPU_ROUTE}")
endif()
if(HPCDL_GPU STREQUAL "none")
  set(HPCDL_GPU "")
endif()
if(HPCDL_NCCL_HOME AND NOT HPCDL_GPU)
  message(FATAL_ERROR "An NCCL was named, but no GPU; add HPCDL_GPU=cuda or HPCDL_GPU=rocm")
endif()
