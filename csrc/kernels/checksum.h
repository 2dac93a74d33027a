// A number by which ranks can tell whether they hold the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hpcdl {

// From 1 to 2^32, or 0 if all bytes are zero. A change to one 32-bit word always changes it.
uint64_t checksum(const char* data, size_t bytes);

}  // namespace hpcdl
