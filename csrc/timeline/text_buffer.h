// Joins many short texts and numbers, several times faster than std::string does: there is one
// check for room for each call, and the copying of literals is inlined.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace hpcdl {

class TextBuffer {
 public:
  template <class... Parts>
  __attribute__((always_inline)) void add(const Parts&... parts) {
    const size_t most = size_ + (most_bytes(parts) + ...);
    if (most > letters_.size()) letters_.resize(2 * most);
    char* end = letters_.data() + size_;
    ((end = write(end, parts)), ...);
    size_ = end - letters_.data();
  }

  std::string_view view() const { return {letters_.data(), size_}; }
  void clear() { size_ = 0; }

 private:
  static constexpr size_t kMostDigits = 20;

  static size_t most_bytes(std::string_view text) { return text.size(); }
  static size_t most_bytes(int64_t) { return kMostDigits; }

  __attribute__((always_inline)) static char* write(char* end, std::string_view text) {
    std::memcpy(end, text.data(), text.size());
    return end + text.size();
  }
  static char* write(char* end, int64_t number) {
    return std::to_chars(end, end + kMostDigits, number).ptr;
  }

  std::string letters_;
  size_t size_ = 0;
};

}  // namespace hpcdl
