#include "transport/mpi/library.h"

#include <dlfcn.h>

#include <thread>

#include "transport/mpi/abi.h"

namespace hpcdl::mpi {

// Global, because MPI's own plug-ins look for its symbols there.
Library::Library(const std::string& path)
    : handle_(dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL)), path_(path) {
  if (!handle_) throw TransportError(dlerror());
  char text[kLongestText + 1] = {};
  int length = 0;
  call("MPI_Get_library_version", text, &length);
  version_ = text;
  open_mpi_ = dlsym(handle_, OpenMpiAbi::kWorld) != nullptr;
  const auto mentions = [&](const char* word) { return version_.find(word) != std::string::npos; };
  const bool mpich = mentions("MPICH") || mentions("MVAPICH") || mentions("Intel");
  if (!open_mpi_ && (!mpich || path.find("libmpi_abi") != std::string::npos)) {
    throw TransportError(path + " has neither MPICH's nor Open MPI's binary interface");
  }
}

int Library::start() {
  const std::lock_guard lock(mutex_);
  if (flag("MPI_Finalized")) {
    throw TransportError("MPI_Finalize has been called, and MPI cannot start again in a process");
  }
  int level = 0;
  if (flag("MPI_Initialized")) {
    call("MPI_Query_thread", &level);
  } else {
    call("MPI_Init_thread", static_cast<int*>(nullptr), static_cast<char***>(nullptr),
         kThreadMultiple, &level);
    must_finish_ = true;
  }
  return level;
}

void Library::finish() {
  using namespace std::chrono_literals;
  if (!must_finish_.exchange(false)) return;
  for (int tries = 0; blocked_threads > 0; ++tries) {
    if (tries == 200) return;
    std::this_thread::sleep_for(10ms);
  }
  if (!flag("MPI_Finalized")) call("MPI_Finalize");
}

void* Library::symbol(const char* name) const {
  void* const address = dlsym(handle_, name);
  if (!address) throw TransportError(path_ + " is no MPI 3 library: it lacks " + name);
  return address;
}

void Library::check(const char* name, int code) const {
  if (code == 0) return;
  char text[kLongestText + 1] = {};
  int length = 0;
  reinterpret_cast<int (*)(int, char*, int*)>(symbol("MPI_Error_string"))(code, text, &length);
  throw TransportError(std::string(name) + " failed: " + text);
}

bool Library::flag(const char* name) const {
  int value = 0;
  call(name, &value);
  return value != 0;
}

}  // namespace hpcdl::mpi
