#include "transport/nccl/library.h"

#include <dlfcn.h>

namespace hpcdl::nccl {

Library::Library(const std::string& path) {
  void* const handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
#define HPCDL_LOAD(name, result, parameters)                         \
  name = reinterpret_cast<nccl::name*>(dlsym(handle, "nccl" #name)); \
  if (!name) throw std::runtime_error(path + " is no NCCL 2.14 or later: it lacks nccl" #name);
  HPCDL_NCCL_FUNCTIONS(HPCDL_LOAD)
#undef HPCDL_LOAD
  check(GetVersion(&version_));
  if (version_ < kOldestVersion) throw std::runtime_error(path + " is older than NCCL 2.14");
}

std::string Library::describe(Result result) const {
  return std::string("NCCL reported \"") + GetErrorString(result) +
         "\" (NCCL_DEBUG=WARN shows why, and HPCDL_GPU_ROUTE=staged does without NCCL)";
}

void Library::check(Result result) const {
  if (result != Result::Success) throw Error(describe(result));
}

}  // namespace hpcdl::nccl
