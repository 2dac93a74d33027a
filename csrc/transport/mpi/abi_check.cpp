// Compiled against the site's own mpi.h, so that an MPI with another binary interface fails the
// build and not a job.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <type_traits>

#include "transport/mpi/abi.h"

namespace hpcdl::mpi {

#if defined(OPEN_MPI)
using Abi = OpenMpiAbi;
static_assert(std::is_pointer_v<MPI_Comm> && std::is_pointer_v<MPI_Request>);
#elif defined(MPICH_VERSION) || defined(MPICH_NAME)
using Abi = MpichAbi;
static_assert(std::is_same_v<MPI_Comm, int> && std::is_same_v<MPI_Request, int>);
static_assert(MPI_COMM_WORLD == Abi::kWorld);
static_assert(MPI_BYTE == Abi::kByte);
static_assert(MPI_INT64_T == Abi::kInt64 && MPI_UINT64_T == Abi::kUInt64);
static_assert(MPI_FLOAT == Abi::kFloat && MPI_DOUBLE == Abi::kDouble);
static_assert(MPI_SUM == Abi::kSum);
static_assert(MPI_ERRORS_RETURN == Abi::kErrorsReturn);
#else
#error "This MPI has neither MPICH's nor Open MPI's binary interface"
#endif

static_assert(MPI_VERSION >= 3);
static_assert(MPI_TAG_UB == Abi::kTagUpperBound);
static_assert(MPI_ANY_SOURCE == Abi::kAnySource);
static_assert(MPI_THREAD_SERIALIZED == kThreadSerialized);
static_assert(MPI_THREAD_MULTIPLE == kThreadMultiple);
static_assert(MPI_MAX_LIBRARY_VERSION_STRING <= kLongestText);
static_assert(MPI_MAX_ERROR_STRING <= kLongestText);

}  // namespace hpcdl::mpi
