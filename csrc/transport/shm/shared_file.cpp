#include "transport/shm/shared_file.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

namespace hpcdl {

static void fail(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

// glibc wraps this call only from 2.27.
SharedFile::SharedFile()
    : SharedFile(static_cast<int>(syscall(SYS_memfd_create, "hpcdl", MFD_CLOEXEC))) {}

SharedFile::SharedFile(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) fail("cannot create shared memory");
}

SharedFile::~SharedFile() { close(descriptor_); }

std::shared_ptr<char> SharedFile::map(uint64_t offset, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (auto existing = mappings_[offset].lock()) return existing;
  // Unlike ftruncate, this never shrinks a file that another rank has just grown.
  while (fallocate(descriptor_, 0, static_cast<off_t>(offset + bytes - 1), 1) != 0) {
    if (errno != EINTR) fail("cannot grow shared memory (is `ulimit -f` set?)");
  }
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                             static_cast<off_t>(offset));
  if (address == MAP_FAILED) fail("cannot map shared memory");
  std::shared_ptr<char> mapping(static_cast<char*>(address),
                                [bytes](char* data) { munmap(data, bytes); });
  mappings_[offset] = mapping;
  return mapping;
}

void SharedFile::discard(uint64_t offset, size_t bytes) {
  const std::lock_guard lock(mutex_);
  mappings_.erase(offset);
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace hpcdl
