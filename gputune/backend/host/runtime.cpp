// Runs a launch on one CPU thread. Each CUDA thread is a fiber.
//
// A warp runs all the way to its next block barrier before the next warp starts, so that a missing
// barrier shows as a wrong result. Switching warps at warp operations would act as a barrier and hide it.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <ctime>
#include <deque>

#include "lockstep.h"
#include "runtime.h"
#include "tensor_sums.h"
#include "traffic.h"

namespace gputune {
namespace {

using Entry = void (*)(Runtime*, void* const* args, int count);

constexpr size_t STACK_BYTES = 256 << 10, PAGE_BYTES = 64 << 10;
constexpr int GUARD_BYTES = 256;
constexpr int POISON = 0xff;  // a NaN in every floating-point type

enum class State { ready, at_warp_operation, at_barrier, exited };

struct Copy { void* to; char data[16]; int bytes, group; };

struct Fiber {
    jmp_buf resume;
    bool created;
    State state;
    Dim3 idx;
    WarpOperation operation;
    unsigned mask;
    void* arguments;
    std::deque<Copy> copies;
    int committed_groups;
    char* stack;
};

Runtime runtime;
Fiber fibers[1024];
Fiber* current;
jmp_buf scheduler, failure;
Entry entry;
void* const* entry_args;
char message[256], doubted[256];
Tracer tracer;
VolatileAccesses volatile_accesses;
alignas(128) char shared_memory[MAX_SHARED_BYTES];

void suspend(State state) {
    current->state = state;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// A fiber serves one thread of every block, so that it is set up only once.
void fiber_main() {
    for (;;) {
        entry(&runtime, entry_args, runtime.buffer_count);
        suspend(State::exited);
    }
}

[[noreturn]] void fail(const char* what, long long number) {
    const Dim3 block = runtime.block_idx;
    snprintf(message, sizeof message, "%s %lld (block %u,%u,%u, thread %d)", what, number, block.x, block.y, block.z,
             int(current - fibers));
    _longjmp(failure, 1);
}

void doubt(const char* what, const char* file, int line, bool goes_on) {
    if (goes_on && *doubted) return;
    snprintf(doubted, sizeof doubted, file ? "%s (%s, line %d)" : "%s", what, file, line);
    if (!goes_on) *message = 0, _longjmp(failure, 1);
}

// While it lives, denormal numbers count as zero.
struct Flushing {
#ifdef __x86_64__
    const unsigned before = __builtin_ia32_stmxcsr();
    explicit Flushing(bool on) { __builtin_ia32_ldmxcsr(on ? before | 0x8040 : before); }
    ~Flushing() { __builtin_ia32_ldmxcsr(before); }
#else
    explicit Flushing(bool) {}
#endif
};

[[noreturn]] void create(Fiber& fiber) {
    if (!fiber.stack) {
        void* pages = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED) fail("no memory for a stack; bytes:", STACK_BYTES);
        mprotect(pages, PAGE_BYTES, PROT_NONE);
        fiber.stack = static_cast<char*>(pages);
    }
    static ucontext_t context;
    getcontext(&context);
    // Stagger the stacks, or their tops would compete for the same cache sets.
    context.uc_stack = {fiber.stack, 0, STACK_BYTES - (&fiber - fibers) % 32 * 1088};
    makecontext(&context, fiber_main, 0);
    fiber.created = true;
    setcontext(&context);
    __builtin_unreachable();
}

// _setjmp, unlike swapcontext, makes no system call.
__attribute__((noinline)) void resume(Fiber& fiber) {
    current = &fiber;
    runtime.thread_idx = fiber.idx;
    if (_setjmp(scheduler)) return;
    if (!fiber.created) create(fiber);
    _longjmp(fiber.resume, 1);
}

// Does the operation that a lane waits at, if the other lanes of its mask have come to it too, or have exited.
bool try_operation(Fiber* lanes, int count, const Fiber& asking) {
    void* arguments[32] = {};
    for (int i = 0; i < count; ++i) {
        const Fiber& lane = lanes[i];
        const bool same =
            lane.state == State::at_warp_operation && lane.operation == asking.operation && lane.mask == asking.mask;
        if (same) arguments[i] = lane.arguments;
        else if (asking.mask >> i & 1 && lane.state != State::exited) return false;
    }
    for (int i = 0; i < count; ++i)
        if (arguments[i]) lanes[i].state = State::ready;
    asking.operation(arguments);
    return true;
}

// Run a warp until each lane has exited or reached a block barrier.
void run_warp(Fiber* lanes, int count, bool backwards) {
    for (;;) {
        volatile_accesses.forget();
        for (int i = 0; i < count; ++i) {
            Fiber& lane = lanes[backwards ? count - 1 - i : i];
            if (lane.state == State::ready) resume(lane);
        }
        Fiber* waiting = nullptr;
        bool moved = false;
        for (Fiber* lane = lanes; lane < lanes + count; ++lane)
            if (lane->state == State::at_warp_operation) moved |= try_operation(lanes, count, *(waiting = lane));
        if (!waiting) return tracer.settle(runtime.shared);
        if (!moved) current = waiting, fail("lanes wait at different warp operations or barriers; lane", waiting - lanes);
    }
}

void run_block(int threads, bool backwards) {
    for (int i = 0; i < threads; ++i) {
        fibers[i].state = State::ready;
        fibers[i].copies.clear();
    }
    const int warps = (threads + 31) / 32;
    for (bool waiting = true; waiting;) {
        for (int i = 0; i < warps; ++i) {
            const int first = 32 * (backwards ? warps - 1 - i : i);
            run_warp(fibers + first, std::min(32, threads - first), backwards);
        }
        waiting = false;
        for (int i = 0; i < threads; ++i)
            if (fibers[i].state == State::at_barrier) fibers[i].state = State::ready, waiting = true;
    }
}

void wait_at(unsigned mask, WarpOperation operation, void* arguments) {
    const int lane = (current - fibers) % 32;
    if (mask && !(mask >> lane & 1)) fail("a warp operation's mask lacks its own lane", lane);
    current->operation = operation;
    current->mask = mask;
    current->arguments = arguments;
    suspend(State::at_warp_operation);
}

// The destination is undefined from the start of a copy until the wait for its group.
void start_copy(void* to, const void* from, int bytes) {
    Copy copy = {to, {}, bytes, current->committed_groups};
    if (from) memcpy(copy.data, from, bytes);
    memset(to, POISON, bytes);
    current->copies.push_back(copy);
}

void wait_copies(int pending) {
    auto& copies = current->copies;
    for (; !copies.empty() && copies.front().group < current->committed_groups - pending; copies.pop_front())
        memcpy(copies.front().to, copies.front().data, copies.front().bytes);
}

// The thread-local storage of the library that holds `inside`: its __shared__ variables.
Range static_shared(void* inside) {
    Range found = {Address(inside), 0};
    dl_iterate_phdr([](dl_phdr_info* library, size_t, void* data) {
        Range& range = *static_cast<Range*>(data);
        for (int i = 0; i < library->dlpi_phnum; ++i) {
            const Address begin = Address(library->dlpi_tls_data), end = begin + library->dlpi_phdr[i].p_memsz;
            if (library->dlpi_phdr[i].p_type != PT_TLS || range.begin < begin || range.begin >= end) continue;
            range = {begin, end};
            return 1;
        }
        return 0;
    }, &found);
    return found.end ? found : Range{};
}

double thread_seconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

// Tells a launch that is too large for the CPU from one that hangs, by the pace of its first blocks.
void check_pace(double start, double share_done, double patience) {
    const double spent = thread_seconds() - start;
    if (spent < patience / 10 || spent / share_done < patience) return;
    char what[96];
    snprintf(what, sizeof what, "a launch that would run past the timeout there, for about %.0f s", spent / share_done);
    doubt(what, nullptr, 0, false);
}

Dim3 unflatten(long long index, Dim3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

}  // namespace

struct LaunchRequest {
    Entry entry;
    void* (*shared_anchor)();
    Dim3 grid, block;
    int shared_bytes, arg_count;
    void* args[MAX_BUFFERS];
    long long arg_bytes[MAX_BUFFERS];
    int scalar_bytes[MAX_BUFFERS];
    long long first_block, block_count;
    int backwards, capability, flushes;
    char* own_shared;  // where a user's kernel has its dynamic shared memory, followed by a guard
    double patience;  // the seconds that it may take, or 0 for no limit
    Traffic traffic;  // filled in, for a kernel built with GPUTUNE_TRACE
    const char* doubt;  // filled in: what makes the result on a GPU unknown, or an empty text
};

// Returns null, or what went wrong. That is empty if a doubt stopped the launch.
extern "C" __attribute__((visibility("default"))) const char* gputune_launch(LaunchRequest* request) {
    runtime.block_dim = request->block;
    runtime.grid_dim = request->grid;
    char* const shared = request->own_shared ?: shared_memory;
    const int guarded = request->shared_bytes + (request->own_shared ? GUARD_BYTES : 0);
    runtime.shared = {Address(shared), Address(shared) + request->shared_bytes};
    runtime.buffer_count = request->arg_count;
    runtime.scalar_bytes = request->scalar_bytes;
    for (int i = 0; i < request->arg_count; ++i)
        runtime.buffers[i] = {Address(request->args[i]), Address(request->args[i]) + request->arg_bytes[i]};
    runtime.block_barrier = [] { suspend(State::at_barrier); };
    runtime.masked_operation = wait_at;
    runtime.warp_operation = [](WarpOperation operation, void* arguments) { wait_at(~0u, operation, arguments ?: current); };
    runtime.start_copy = start_copy;
    runtime.commit_copies = [] { ++current->committed_groups; };
    runtime.wait_copies = wait_copies;
    runtime.trace = [](int line, Address address, int bytes, bool is_store, bool active) {
        tracer.note((current - fibers) % 32, line, address, bytes, is_store, active);
    };
    runtime.tensor_sums = tensor_sums;
    runtime.capability = request->capability;
    runtime.fail = fail;
    runtime.doubt = doubt;
    runtime.volatile_access = [](const void* address, bool is_store) {
        if (auto what = volatile_accesses.note(address, (current - fibers) % 32, is_store)) doubt(what, nullptr, 0, false);
    };
    request->doubt = doubted;
    *doubted = 0;
    const Flushing flushing(request->flushes);
    entry = request->entry;
    entry_args = request->args;
    tracer = {};

    const int threads = request->block.x * request->block.y * request->block.z;
    for (int i = 0; i < threads; ++i) fibers[i].idx = unflatten(i, request->block);
    if (_setjmp(failure)) {
        for (Fiber& fiber : fibers) fiber.created = false;  // they stopped in the middle of the kernel
        return message;
    }
    const Range variables = static_shared(request->shared_anchor());
    const double start = thread_seconds();
    for (long long i = 0; i < request->block_count; ++i) {
        if (request->patience && i) check_pace(start, double(i) / request->block_count, request->patience);
        runtime.block_idx =
            unflatten(request->first_block + (request->backwards ? request->block_count - 1 - i : i), request->grid);
        memset(shared, POISON, guarded);
        if (variables.end) memset(reinterpret_cast<void*>(variables.begin), POISON, variables.end - variables.begin);
        run_block(threads, request->backwards);
        for (int at = request->shared_bytes; at < guarded; ++at)
            if (shared[at] != char(POISON)) fail("a write past the launch's dynamic shared memory, at byte", at);
    }
    request->traffic = tracer.traffic;
    return nullptr;
}

}  // namespace gputune
