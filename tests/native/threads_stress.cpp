// Several callers share the pool, for ThreadSanitizer to watch. Each unit must be run exactly once.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "threads.h"

namespace {

std::atomic<int> faults{0}, helped{0};

struct Work {
    std::vector<int> visits;
    std::thread::id caller = std::this_thread::get_id();
};

void visit(void *context, int64_t begin, int64_t end) {
    Work &work = *static_cast<Work *>(context);
    for (int64_t unit = begin; unit < end; ++unit) ++work.visits[unit];
    helped += std::this_thread::get_id() != work.caller;
}

void keep_calling(int seed) {
    for (int round = seed; round < seed + 3000; ++round) {
        Work work{std::vector<int>(round * 37 % 5000)};
        const bool is_interrupted = round % 11 == 0;
        qpool::Call call{};
        call.threads = 1 + round % 5;
        call.interrupted = [] { return 1; };
        qpool::parallel(call, work.visits.size(), is_interrupted ? 1e9 : 1e6, visit, &work);
        const auto is_wrong = [&](int visits) {
            return visits > 1 || (visits == 0 && !is_interrupted);
        };
        faults += std::any_of(work.visits.begin(), work.visits.end(), is_wrong);
        if (round % 50 == 0)
            std::this_thread::sleep_for(std::chrono::milliseconds(1));  // helpers doze off
    }
}

}  // namespace

int main() {
    keep_calling(0);
    std::vector<std::thread> callers;
    for (int seed = 1; seed <= 3; ++seed) callers.emplace_back(keep_calling, seed);
    for (std::thread &caller : callers) caller.join();
    std::printf("thread pool: %d tasks run by helpers, %d faults\n", helped.load(), faults.load());
    return faults > 0 || helped == 0;
}
