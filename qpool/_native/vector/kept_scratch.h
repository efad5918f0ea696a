// Scratch memory that is kept from one call to the next.
#pragma once

#include <cstdlib>

#include "../layer.h"

namespace qpool {

struct KeptBlock {
    int64_t bytes;  // that follow it
};
// Shared by every loop of every build.
inline KeptBlock *spare_blocks[4];

namespace {

// Scratch as large as an output must not be freed beside it: malloc would then hand both back to
// the system, and every call would fault their pages in again, at ten times its own cost.
class KeptScratch {
public:
    KeptScratch(Call &call, int64_t bytes) {
        for (KeptBlock *&spare : spare_blocks) {
            block_ = __atomic_exchange_n(&spare, nullptr, __ATOMIC_ACQUIRE);
            if (block_) break;
        }
        if (block_ && block_->bytes >= bytes) return;
        std::free(block_);
        block_ = static_cast<KeptBlock *>(std::malloc(sizeof(KeptBlock) + kAlignment + bytes));
        if (block_) block_->bytes = bytes;
        else report(call, kOutOfMemory);
    }
    KeptScratch(const KeptScratch &) = delete;

    ~KeptScratch() {
        for (KeptBlock *&spare : spare_blocks) {
            if (!block_ || block_->bytes > kMostKeptBytes) break;
            block_ = __atomic_exchange_n(&spare, block_, __ATOMIC_ACQ_REL);
        }
        std::free(block_);
    }

    // Aligned to a cache line. Null if there is no memory, and the call then fails.
    char *data() const {
        if (!block_) return nullptr;
        char *const start = reinterpret_cast<char *>(block_ + 1);
        return start + -reinterpret_cast<uintptr_t>(start) % kAlignment;
    }

private:
    static constexpr size_t kAlignment = 64;
    static constexpr int64_t kMostKeptBytes = 8 << 20;
    KeptBlock *block_;
};

}  // namespace
}  // namespace qpool
