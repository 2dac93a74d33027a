// Text that is built without allocating, so also in a crashed process. What does not fit is cut.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string_view>

namespace hpcdl {

class FixedText {
 public:
  // Control characters become '?', so that a name can neither end its line nor drive a terminal.
  FixedText& operator<<(std::string_view text) {
    for (const char letter : text) add(static_cast<unsigned char>(letter) < ' ' ? '?' : letter);
    return *this;
  }

  FixedText& operator<<(int64_t number) {
    char digits[24];
    const char* const end = std::to_chars(digits, digits + sizeof digits, number).ptr;
    return *this << std::string_view(digits, end - digits);
  }

  void add_lines(const FixedText& lines) {
    for (const char letter : lines.view()) add(letter);
  }
  void end_line() { add('\n'); }
  void cut_to(size_t size) { size_ = std::min(size_, size); }
  std::string_view view() const { return {letters_, size_}; }

 private:
  void add(char letter) {
    if (size_ < sizeof letters_) letters_[size_++] = letter;
  }

  char letters_[16 << 10] = {};
  size_t size_ = 0;
};

}  // namespace hpcdl
