// Compiled with a real nccl.h or rccl.h included first, so that another binary interface fails the
// build and not a job.
#include <type_traits>

#include "transport/nccl/abi.h"

namespace hpcdl::nccl {

// Puts hpcdl's types for NCCL's in a declaration.
template <class T>
struct Ours {
  using Is = T;
};
template <class T>
using OursFor = typename Ours<T>::Is;
template <class T>
struct Ours<T*> {
  using Is = OursFor<T>*;
};
template <class Returned, class... Parameters>
struct Ours<Returned(Parameters...)> {
  using Is = OursFor<Returned>(OursFor<Parameters>...);
};

template <class Returned, class... Parameters>
auto last_parameter(Returned (*)(Parameters...)) -> decltype((Parameters{}, ...));
using VendorStream = std::decay_t<decltype(last_parameter(ncclSend))>;

#define HPCDL_SAME(theirs, ours)                                                     \
  static_assert(sizeof(theirs) == sizeof(ours) && alignof(theirs) == alignof(ours)); \
  template <>                                                                        \
  struct Ours<theirs> {                                                              \
    using Is = ours;                                                                 \
  };
HPCDL_SAME(ncclResult_t, Result)
HPCDL_SAME(ncclRedOp_t, Op)
HPCDL_SAME(ncclDataType_t, Type)
HPCDL_SAME(ncclUniqueId, UniqueId)
HPCDL_SAME(ncclComm_t, Comm)
HPCDL_SAME(VendorStream, Stream)
template <>
struct Ours<ncclConfig_t> {
  using Is = Config;
};
constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
static_assert(offsetof(ncclConfig_t, blocking) == offsetof(Config, blocking) &&
              kDefaults.magic == Config{}.magic);

#define HPCDL_CHECK(name, result, parameters) \
  static_assert(std::is_same_v<OursFor<decltype(::nccl##name)>, name>, "nccl" #name);
HPCDL_NCCL_FUNCTIONS(HPCDL_CHECK)

static_assert(NCCL_VERSION_CODE >= kOldestVersion);
static_assert(Result{ncclSuccess} == Result::Success &&
              Result{ncclInProgress} == Result::InProgress);
static_assert(Op{ncclSum} == Op::Sum && Op{ncclProd} == Op::Product);
static_assert(Op{ncclMax} == Op::Max && Op{ncclMin} == Op::Min && Op{ncclAvg} == Op::Average);
static_assert(Type{ncclUint8} == Type::UInt8 && Type{ncclInt32} == Type::Int32);
static_assert(Type{ncclInt8} == Type::Int8);
static_assert(Type{ncclInt64} == Type::Int64 && Type{ncclUint64} == Type::UInt64);
static_assert(Type{ncclFloat16} == Type::Float16 && Type{ncclBfloat16} == Type::BFloat16);
static_assert(Type{ncclFloat32} == Type::Float32 && Type{ncclFloat64} == Type::Float64);

}  // namespace hpcdl::nccl
