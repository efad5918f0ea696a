// All that the compiled code asks of the operating system beyond standard C++.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#endif

namespace qpool {

// The core that runs this thread, or 0 where the system does not say.
inline int current_core() {
#ifdef __linux__
    return sched_getcpu();
#else
    return 0;
#endif
}

#ifdef _WIN32

// Windows has no fork, and delivers Ctrl-C on a thread of its own.
inline void after_fork_in_child(void (*)()) {}

template <class Function>
void with_signals_blocked(Function function) {
    function();
}

#else

inline void after_fork_in_child(void (*function)()) { pthread_atfork(nullptr, nullptr, function); }

template <class Function>
void with_signals_blocked(Function function) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    function();
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

#endif

}  // namespace qpool
