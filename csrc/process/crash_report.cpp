// What a rank says when it crashes or exits with a failure. Signal handlers belong to the process,
// so this state is global.
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>

#include "process/process.h"
#include "process/python_stack.h"

namespace hpcdl {
namespace {

struct Fault {
  int number;
  const char* name;
  struct sigaction earlier{};
};
Fault faults[] = {{SIGSEGV, "SIGSEGV"},
                  {SIGBUS, "SIGBUS"},
                  {SIGFPE, "SIGFPE"},
                  {SIGILL, "SIGILL"},
                  {SIGABRT, "SIGABRT"}};

// One for each init(). A handler may be reading an old one, so none is freed.
struct RankInfo {
  pid_t process;
  unsigned long program_thread;
  std::string name, line_prefix;
  std::shared_ptr<RecentOperations> recent;
  std::atomic<bool> owes_recent_operations;
};
std::atomic<RankInfo*> current_rank{nullptr};

// A forked child inherits the handlers, but is no rank.
RankInfo* rank_of_this_process() {
  RankInfo* const rank = current_rank;
  return rank && rank->process == getpid() ? rank : nullptr;
}

void say(std::string_view text) {
  ssize_t written;
  while (!text.empty() && (written = write(STDERR_FILENO, text.data(), text.size())) > 0) {
    text.remove_prefix(written);
  }
}

void add_recent_operations(const RankInfo& rank, FixedText& text) {
  if (rank.recent->is_empty()) return;
  rank.recent->describe(text << "hpcdl: ");
  text.end_line();
}

void* faulting_instruction([[maybe_unused]] const ucontext_t& context) {
#if defined(__x86_64__)
  return reinterpret_cast<void*>(context.uc_mcontext.gregs[REG_RIP]);
#elif defined(__aarch64__)
  return reinterpret_cast<void*>(context.uc_mcontext.pc);
#else
  return nullptr;
#endif
}

void report_crash(const RankInfo& rank, const Fault& fault, void* instruction) {
  // Not on the stack, which may be a small alternate one.
  static StackReader reader;
  static FixedText stack, text;
  const bool is_in_python = reader.add_stack(pthread_self(), rank.line_prefix, stack);
  if (!is_in_python) reader.add_stack(rank.program_thread, rank.line_prefix, stack);
  text << "hpcdl: " << rank.name << " crashed with " << fault.name;
  if (instruction) reader.add_library(instruction, text);
  text << (is_in_python ? "." : ", on a thread outside Python.");
  if (!stack.view().empty()) text << " Python stack, most recent call last:";
  text.end_line();
  text.add_lines(stack);
  add_recent_operations(rank, text);
  say(text.view());
}

void on_fault(int number, siginfo_t* info, void* context) {
  enum { kQuiet, kReporting, kReported };
  static std::atomic<int> progress{kQuiet};
  const int saved_errno = errno;
  const Fault& fault = *std::find_if(std::begin(faults), std::end(faults),
                                     [&](const Fault& each) { return each.number == number; });
  const bool was_sent = info->si_code <= 0;
  int expected = kQuiet;
  const RankInfo* const rank = rank_of_this_process();
  if (rank && progress.compare_exchange_strong(expected, kReporting)) {
    report_crash(*rank, fault,
                 was_sent ? nullptr : faulting_instruction(*static_cast<ucontext_t*>(context)));
    progress = kReported;
  }
  // The threads of a parallel loop tend to crash together.
  for (int naps = 0; rank && progress == kReporting && naps < 300; ++naps) usleep(10'000);

  // The instruction faults again, into faulthandler, MPI's handler or a core dump.
  sigaction(number, &fault.earlier, nullptr);
  if (was_sent) raise(number);
  errno = saved_errno;
}

// Java, which pyarrow starts to read from HDFS, faults on purpose all the time.
bool is_handled_by_java(int number) {
  struct sigaction current;
  sigaction(number, nullptr, &current);
  Dl_info owner;
  return dladdr(reinterpret_cast<void*>(current.sa_sigaction), &owner) &&
         std::string_view(owner.dli_fname).find("/libjvm.so") != std::string_view::npos;
}

void catch_faults() {
  stack_t alternate;
  if (sigaltstack(nullptr, &alternate) == 0 && alternate.ss_flags & SS_DISABLE) {
    constexpr size_t kBytes = 256 << 10;  // for when the stack itself has overflowed
    alternate = {new char[kBytes], 0, kBytes};
    sigaltstack(&alternate, nullptr);
  }
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (Fault& fault : faults) {
    if (!is_handled_by_java(fault.number)) sigaction(fault.number, &action, &fault.earlier);
  }
}

}  // namespace

void say_recent_operations() {
  RankInfo* const rank = rank_of_this_process();
  if (!rank || !rank->owes_recent_operations.exchange(false)) return;
  FixedText text;
  add_recent_operations(*rank, text);
  say(text.view());
}

void install_crash_handlers(const Context& context) {
  const std::string rank = "rank " + std::to_string(context.options.rank);
  const RankInfo* const earlier = current_rank.exchange(
      new RankInfo{getpid(),
                   pthread_self(),
                   rank + " on " + context.options.hosts[context.options.rank],
                   "hpcdl: " + rank + ":   ",
                   context.recent_operations,
                   {context.options.hosts.size() > 1}});
  if (earlier) return;
  catch_faults();
  on_exit([](int status, void*) { status != 0 ? say_recent_operations() : void(); }, nullptr);
}

}  // namespace hpcdl
