#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace hpcdl {

// A thread that takes no signals, so that they interrupt the program's own waits.
template <class Work>
std::thread start_background_thread(const char* name, Work work) {
  return std::thread([name, work] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

}  // namespace hpcdl
