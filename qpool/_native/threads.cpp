#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "floats.h"
#include "platform.h"

namespace qpool {
namespace {

// A thread needs this much work to repay waking it.
constexpr double kNanosecondsPerThread = 9e3;
// Longer calls are cut into pieces of this length, to look for Ctrl-C between them.
constexpr double kNanosecondsPerPoll = 2e7;
// Several tasks each let the other threads take over from one that is slow to wake.
constexpr int kTasksPerThread = 8;
// SharedWork counts tasks in 32 bits.
constexpr double kMostTasks = 1e9;
// How long a thread waits awake before it sleeps.
constexpr std::chrono::microseconds kSpin{50};

void run_watched(Call &call, Task task, void *context, int64_t begin, int64_t end) {
    if (call.watched) take_flags(call.watched);
    task(context, begin, end);
    if (call.watched && take_flags(call.watched)) report(call, kFloatException);
}

struct SharedWork {
    Call &call;
    Task task;
    void *context;
    int64_t units, tasks;
    // Tasks taken from the front in the low half, and from the back in the high half. The caller
    // works from the front and helpers from the back, so repeated calls find their data in cache.
    std::atomic<uint64_t> taken{0};

    int64_t boundary(int64_t index) const {
        return units / tasks * index + std::min(units % tasks, index);
    }

    void take_tasks(bool is_caller, bool polls) {
        while (!__atomic_load_n(&call.outcome, __ATOMIC_RELAXED)) {
            const uint64_t before = taken.fetch_add(is_caller ? 1 : uint64_t{1} << 32);
            const int64_t front = before & 0xffffffff, back = before >> 32;
            if (front + back >= tasks) return;
            const int64_t index = is_caller ? front : tasks - 1 - back;
            run_watched(call, task, context, boundary(index), boundary(index + 1));
            if (polls && call.interrupted()) report(call, kInterrupted);
        }
    }
};

template <class Condition>
bool spin_until(Condition condition) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (!condition()) {
        if (std::chrono::steady_clock::now() > deadline) return false;
    }
    return true;
}

class Pool {
public:
    // Offers the work to helpers. False if the pool is serving another call.
    bool open(SharedWork &shared, int helpers) {
        if (busy_.exchange(true)) return false;
        callers_core_.store(current_core(), std::memory_order_relaxed);
        hire(helpers);
        {
            std::lock_guard<std::mutex> lock(mutex_);
            shared_ = &shared;
            seats_ = helpers;
        }
        ++generation_;
        if (sleepers_ == 0) return true;
        std::unique_lock<std::mutex> lock(mutex_);
        const int wanted = std::min(helpers - (workers_ - sleepers_), sleepers_.load());
        lock.unlock();
        for (int i = 0; i < wanted; ++i) wake_.notify_one();
        return true;
    }

    // Waits only for helpers that joined, so one that never got a core costs nothing.
    void close() {
        {
            std::lock_guard<std::mutex> lock(mutex_);
            seats_ = 0;
        }
        const auto all_left = [this] { return working_ == 0; };
        if (!spin_until(all_left)) {
            std::unique_lock<std::mutex> lock(mutex_);
            done_.wait(lock, all_left);
        }
        busy_ = false;
    }

private:
    void hire(int helpers) {
        if (workers_ >= helpers) return;
        // Helpers inherit this mask, which leaves signals to Python's threads.
        with_signals_blocked([&] {
            try {
                for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
            } catch (const std::system_error &) {
                // The system has no more threads to give; those that exist do the work.
            }
        });
    }

    void serve() {
        use_standard_floats();  // a new thread may inherit the settings of its maker
        for (uint64_t seen = 0;;) {
            const auto offered = [&] { return generation_ != seen; };
            const bool is_awake = spin_until([&] {
                // When no core is idle, a helper may be woken on the caller's, and must not hold it
                // up.
                if (current_core() == callers_core_) std::this_thread::yield();
                return offered();
            });
            std::unique_lock<std::mutex> lock(mutex_);
            if (!is_awake) {
                ++sleepers_;
                wake_.wait(lock, offered);
                --sleepers_;
            }
            seen = generation_;
            if (seats_ == 0) continue;
            --seats_;
            ++working_;
            SharedWork &shared = *shared_;
            lock.unlock();
            shared.take_tasks(/*is_caller=*/false, /*polls=*/false);
            if (--working_ == 0) {
                lock.lock();
                done_.notify_one();
            }
        }
    }

    std::atomic<bool> busy_{false};
    int workers_ = 0;  // guarded by busy_
    std::mutex mutex_;
    SharedWork *shared_ = nullptr;
    int seats_ = 0;
    std::atomic<int> sleepers_{0}, working_{0}, callers_core_{-1};
    std::atomic<uint64_t> generation_{0};
    std::condition_variable wake_, done_;
};

// Never destroyed: its threads outlive main(). A forked child has none of them, and starts anew.
Pool *pool = [] {
    after_fork_in_child([] { pool = new Pool; });
    return new Pool;
}();

}  // namespace

void parallel(Call &call, int64_t units, double nanoseconds, Task task, void *context) {
    const bool polls = nanoseconds > 2 * kNanosecondsPerPoll;
    const bool shares = call.threads > 1 && units > 1 && nanoseconds >= 2 * kNanosecondsPerThread;
    if (units == 0) return;
    if (!polls && !shares) return run_watched(call, task, context, 0, units);

    const int threads =
        std::min({1.0 * call.threads, nanoseconds / kNanosecondsPerThread, 1.0 * units});
    const double pieces =
        std::max(1.0 * threads * kTasksPerThread, nanoseconds / kNanosecondsPerPoll);
    SharedWork shared{call, task, context, units,
                      static_cast<int64_t>(std::min({pieces, 1.0 * units, kMostTasks}))};
    Pool *const helping = shares && pool->open(shared, threads - 1) ? pool : nullptr;
    shared.take_tasks(/*is_caller=*/true, polls);
    if (helping) helping->close();
}

}  // namespace qpool
