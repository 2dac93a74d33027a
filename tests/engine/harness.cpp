// Usage: engine_tests [TEST...]
#include "harness.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

// Copies of an exception share their text, by a count in libstdc++ that the sanitizer cannot see.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::runtime_error::~runtime_error\n";
}

namespace hpcdl::testing {
namespace {

constexpr std::chrono::seconds kLongestCase{60};

std::map<std::string, void (*)()>& all_tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

std::mutex progress_mutex;
std::condition_variable progress_made;
std::string current_case;
bool all_have_run = false;

void end_process_on_hang() {
  std::unique_lock lock(progress_mutex);
  while (!all_have_run) {
    if (progress_made.wait_for(lock, kLongestCase) == std::cv_status::timeout) {
      std::fprintf(stderr, "timed out in: %s\n", current_case.c_str());
      std::_Exit(1);
    }
  }
}

}  // namespace

bool register_test(const char* name, void (*body)()) {
  return all_tests().emplace(name, body).second;
}

void fail(const char* file, int line, const std::string& what) {
  const std::lock_guard lock(progress_mutex);
  std::fprintf(stderr, "%s:%d: %s\n  in: %s\n", file, line, what.c_str(), current_case.c_str());
  std::_Exit(1);
}

void describe_case(const std::string& description) {
  const std::lock_guard lock(progress_mutex);
  current_case = description;
  progress_made.notify_one();
}

void Latch::signal() {
  const std::lock_guard lock(mutex_);
  if (--count_ == 0) opened_.notify_all();
}

void Latch::wait() {
  std::unique_lock lock(mutex_);
  opened_.wait(lock, [&] { return count_ <= 0; });
}

}  // namespace hpcdl::testing

int main(int count, char** arguments) {
  using namespace hpcdl::testing;
  auto chosen = all_tests();
  if (count > 1) chosen.clear();
  for (int index = 1; index < count; ++index) {
    const auto test = all_tests().find(arguments[index]);
    if (test == all_tests().end())
      fail(__FILE__, __LINE__, "no test is called " + std::string(arguments[index]));
    chosen.insert(*test);
  }
  std::thread watchdog(end_process_on_hang);
  for (const auto& [name, body] : chosen) {
    describe_case(name);
    body();
    std::fprintf(stderr, "passed %s\n", name.c_str());
  }
  {
    const std::lock_guard lock(progress_mutex);
    all_have_run = true;
  }
  progress_made.notify_one();
  watchdog.join();
}
