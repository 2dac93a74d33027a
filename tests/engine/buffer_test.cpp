#include "common/buffer.h"

#include <cstring>

#include "harness.h"

namespace hpcdl::testing {

constexpr size_t kLarge = 40 << 20;

TEST(a_large_result_reuses_a_freed_one_and_never_a_live_one) {
  Buffer first = Buffer::for_result(kLarge);
  first.data()[kLarge / 2] = 7;
  first = Buffer();
  const Buffer second = Buffer::for_result(kLarge - 1), third = Buffer::for_result(kLarge - 1);
  CHECK(second.size() == kLarge - 1);
  CHECK(second.data()[kLarge / 2] == 7);
  CHECK(third.data() != second.data());
}

TEST(a_result_outgrows_the_freed_one) {
  Buffer::for_result(kLarge);
  const Buffer larger = Buffer::for_result(kLarge * 3 / 2);
  std::memset(larger.data(), 1, larger.size());
  CHECK(larger.data()[kLarge * 3 / 2 - 1] == 1);
}

}  // namespace hpcdl::testing
