// What a kernel compiled for the CPU shares with the runtime that schedules its threads.
#pragma once

namespace gputune {

using Address = __UINTPTR_TYPE__;

struct Dim3 { unsigned x, y, z; };
struct Range { Address begin, end; };

// A warp operation sees the arguments of all 32 lanes at once; those of exited lanes are null.
using WarpOperation = void (*)(void* const* lanes);

enum class TensorType { f16, bf16, tf32 };

constexpr int MAX_BUFFERS = 32, MAX_SHARED_BYTES = 256 << 10;

struct Runtime {
    Dim3 thread_idx, block_idx, block_dim, grid_dim;
    Range shared;
    Range buffers[MAX_BUFFERS];
    int buffer_count;
    const int* scalar_bytes;  // for each argument; 0 for a pointer
    int capability;

    void (*block_barrier)();
    void (*warp_operation)(WarpOperation, void* arguments);
    // Among the lanes of a mask; with none, among those that come together.
    void (*masked_operation)(unsigned mask, WarpOperation, void* arguments);
    void (*start_copy)(void* to, const void* from, int bytes);  // a null source writes zeros
    void (*commit_copies)();
    void (*wait_copies)(int pending);
    void (*tensor_sums)(float* c, const float* a, const float* b, int m, int n, int k, TensorType, int capability);
    void (*trace)(int line, Address address, int bytes, bool is_store, bool active);
    void (*fail)(const char* what, long long number);  // does not return
    // The result on a GPU is not known. Unless it `goes_on`, it does not return.
    void (*doubt)(const char* what, const char* file, int line, bool goes_on);
    void (*volatile_access)(const void* address, bool is_store);
};

}  // namespace gputune
