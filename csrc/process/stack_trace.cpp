// Where a rank is when the stall watch asks.
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "process/process.h"
#include "process/python_stack.h"

namespace hpcdl {
namespace {

// Empty once the thread has ended.
std::string activity_of(long task) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(task) + "/stat"), status);
  const size_t name_end = status.rfind(") ");
  if (name_end == std::string::npos) return "";
  const char state = status[name_end + 2];
  return state == 'R' ? "running" : state == 'D' ? "waiting for a disk" : "asleep";
}

}  // namespace

std::function<StackTrace()> stack_reader_of_this_thread(unsigned long main_thread) {
  struct Thread {
    unsigned long ident;
    long task;
  };
  const Thread caller{pthread_self(), syscall(SYS_gettid)}, main{main_thread, getpid()};
  return [caller, main] {
    for (const Thread& thread : {caller, main}) {
      FixedText stack;
      const std::string activity = activity_of(thread.task);
      if (!activity.empty() &&
          std::make_unique<StackReader>()->add_stack(thread.ident, "", stack)) {
        return StackTrace{activity, std::string(stack.view())};
      }
    }
    return StackTrace{};
  };
}

}  // namespace hpcdl
