// Declares tests and checks. A failed check ends the process, since other ranks would hang.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>

namespace hpcdl::testing {

bool register_test(const char* name, void (*body)());
[[noreturn]] void fail(const char* file, int line, const std::string& what);

// Says what the test is trying now. A failure or a timeout prints it.
void describe_case(const std::string& description);

// Holds threads back until it has been signalled `count` times.
class Latch {
 public:
  explicit Latch(int count = 1) : count_(count) {}
  void signal();
  void wait();

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  int count_;
};

}  // namespace hpcdl::testing

#define TEST(name)                                              \
  void name();                                                  \
  const bool name##_is_registered = register_test(#name, name); \
  void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))

#define CHECK_CONTAINS(text, part)                   \
  (std::string(text).find(part) != std::string::npos \
       ? void()                                      \
       : fail(__FILE__, __LINE__, "'" + std::string(text) + "' lacks '" + (part) + "'"))

// Evaluates to the exception that the statement throws.
#define THROWN(Error, ...)                                        \
  [&]() -> Error {                                                \
    try {                                                         \
      __VA_ARGS__;                                                \
    } catch (const Error& error) {                                \
      return error;                                               \
    }                                                             \
    fail(__FILE__, __LINE__, "no " #Error " from " #__VA_ARGS__); \
  }()
