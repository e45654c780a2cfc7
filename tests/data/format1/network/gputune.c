#include "gputune.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char* entry;
    unsigned grid[3], block[3], shared_bytes;
    int once, first_arg, arg_count;
} launch_info;

typedef struct {
    const char* name;
    size_t cubin_bytes;
    unsigned long cubin_crc;
    int first_buffer, buffer_count, first_launch, launch_count;
} kernel_info;

typedef struct {
    const char* name;
    int kernel;
} name_info;

enum { KERNEL_COUNT = 2, LAUNCH_COUNT = 2, MOST_ARGS = 4 };

static const kernel_info KERNELS[] = {
    {"conv2d_1x4x8x8_4x4x3x3_9390be4e06", 12512, 4277599066UL, 0, 4, 0, 1},
    {"dense_1x4_3x4_4ee56c300a", 12512, 345084903UL, 4, 4, 1, 1},
};

static const gputune_buffer BUFFERS[] = {
    {"x", "float32", GPUTUNE_INPUT, 1024u, 16},
    {"w", "float32", GPUTUNE_INPUT, 576u, 16},
    {"bias", "float32", GPUTUNE_INPUT, 16u, 16},
    {"y", "float32", GPUTUNE_OUTPUT, 576u, 16},
    {"x", "float32", GPUTUNE_INPUT, 16u, 16},
    {"w", "float32", GPUTUNE_INPUT, 48u, 16},
    {"bias", "float32", GPUTUNE_INPUT, 12u, 16},
    {"y", "float32", GPUTUNE_OUTPUT, 12u, 16},
};

static const launch_info LAUNCHES[] = {
    {"conv2d_1x4x8x8_4x4x3x3_9390be4e06", {1, 1, 1}, {64, 1, 1}, 576, 0, 0, 4},
    {"dense_1x4_3x4_4ee56c300a", {1, 1, 1}, {64, 1, 1}, 1792, 0, 4, 4},
};

static const int ARGS[] = {0, 1, 2, 3, 0, 1, 2, 3};

static const name_info NAMES[] = {
    {"Conv0_0", 0},
    {"Gemm5_0", 1},
    {"conv2d_1x4x8x8_4x4x3x3_9390be4e06", 0},
    {"dense_1x4_3x4_4ee56c300a", 1},
};

struct gputune_library {
    CUmodule modules[KERNEL_COUNT];
    CUfunction functions[LAUNCH_COUNT];
};

static int is_kernel(int kernel) { return kernel >= 0 && kernel < KERNEL_COUNT; }

int gputune_kernel_count(void) { return KERNEL_COUNT; }

int gputune_find(const char* name) {
    for (size_t i = 0; name && i < sizeof NAMES / sizeof NAMES[0]; ++i)
        if (strcmp(NAMES[i].name, name) == 0) return NAMES[i].kernel;
    return -1;
}

const char* gputune_kernel_name(int kernel) { return is_kernel(kernel) ? KERNELS[kernel].name : NULL; }

const gputune_buffer* gputune_buffers(int kernel, int* count) {
    if (count) *count = is_kernel(kernel) ? KERNELS[kernel].buffer_count : 0;
    return is_kernel(kernel) ? &BUFFERS[KERNELS[kernel].first_buffer] : NULL;
}

static unsigned long checksum(const unsigned char* data, size_t size) {
    unsigned long crc = 0xffffffffUL;
    for (size_t i = 0; i < size; ++i) {
        crc ^= data[i];
        for (int bit = 0; bit < 8; ++bit) crc = crc & 1 ? crc >> 1 ^ 0xedb88320UL : crc >> 1;
    }
    return crc ^ 0xffffffffUL;
}

static CUresult load_module(const char* folder, const kernel_info* kernel, CUmodule* module) {
    char path[4096];
    const int length = snprintf(path, sizeof path, "%s/%s.cubin", folder, kernel->name);
    FILE* file = length > 0 && (size_t)length < sizeof path ? fopen(path, "rb") : NULL;
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    unsigned char* image = (unsigned char*)malloc(kernel->cubin_bytes + 1);
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (image) {
        const size_t size = fread(image, 1, kernel->cubin_bytes + 1, file);
        const int whole = size == kernel->cubin_bytes && checksum(image, size) == kernel->cubin_crc;
        result = whole ? cuModuleLoadData(module, image) : CUDA_ERROR_INVALID_IMAGE;
    }
    free(image);
    fclose(file);
    return result;
}

static CUresult load_kernel(const char* folder, int index, gputune_library* library) {
    const kernel_info* kernel = &KERNELS[index];
    CUresult result = load_module(folder, kernel, &library->modules[index]);
    for (int i = kernel->first_launch; result == CUDA_SUCCESS && i < kernel->first_launch + kernel->launch_count; ++i) {
        result = cuModuleGetFunction(&library->functions[i], library->modules[index], LAUNCHES[i].entry);
        /* Launches that share an entry share this limit, so it has to cover the largest. */
        unsigned shared_bytes = 0;
        for (int j = kernel->first_launch; j < kernel->first_launch + kernel->launch_count; ++j)
            if (strcmp(LAUNCHES[j].entry, LAUNCHES[i].entry) == 0 && LAUNCHES[j].shared_bytes > shared_bytes)
                shared_bytes = LAUNCHES[j].shared_bytes;
        if (result == CUDA_SUCCESS && shared_bytes)
            result = cuFuncSetAttribute(library->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        (int)shared_bytes);
    }
    return result;
}

CUresult gputune_load(const char* folder, gputune_library** library) {
    if (!folder || !library) return CUDA_ERROR_INVALID_VALUE;
    *library = (gputune_library*)calloc(1, sizeof **library);
    CUresult result = *library ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; result == CUDA_SUCCESS && i < KERNEL_COUNT; ++i) result = load_kernel(folder, i, *library);
    if (result != CUDA_SUCCESS) {
        gputune_unload(*library);
        *library = NULL;
    }
    return result;
}

static CUresult run(const gputune_library* library, int index, const CUdeviceptr* buffers, CUstream stream, int once) {
    if (!library || !is_kernel(index) || !buffers) return CUDA_ERROR_INVALID_VALUE;
    const kernel_info* kernel = &KERNELS[index];
    const int end = kernel->first_launch + kernel->launch_count;

    /* Refuse before anything is queued. */
    for (int i = kernel->first_launch; i < end; ++i)
        for (int arg = 0; LAUNCHES[i].once == once && arg < LAUNCHES[i].arg_count; ++arg) {
            const int buffer = ARGS[LAUNCHES[i].first_arg + arg];
            if (!buffers[buffer] || buffers[buffer] % BUFFERS[kernel->first_buffer + buffer].alignment)
                return CUDA_ERROR_INVALID_VALUE;
        }

    CUresult result = CUDA_SUCCESS;
    for (int i = kernel->first_launch; result == CUDA_SUCCESS && i < end; ++i) {
        const launch_info* launch = &LAUNCHES[i];
        CUdeviceptr pointers[MOST_ARGS];
        void* args[MOST_ARGS];
        if (launch->once != once) continue;
        for (int arg = 0; arg < launch->arg_count; ++arg) {
            pointers[arg] = buffers[ARGS[launch->first_arg + arg]];
            args[arg] = &pointers[arg];
        }
        result = cuLaunchKernel(library->functions[i], launch->grid[0], launch->grid[1], launch->grid[2],
                                launch->block[0], launch->block[1], launch->block[2], launch->shared_bytes, stream,
                                args, NULL);
    }
    return result;
}

CUresult gputune_repack(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return run(library, kernel, buffers, stream, 1);
}

CUresult gputune_launch(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return run(library, kernel, buffers, stream, 0);
}

CUresult gputune_unload(gputune_library* library) {
    CUresult first_error = CUDA_SUCCESS;
    for (int i = 0; library && i < KERNEL_COUNT; ++i) {
        const CUresult result = library->modules[i] ? cuModuleUnload(library->modules[i]) : CUDA_SUCCESS;
        if (first_error == CUDA_SUCCESS) first_error = result;
    }
    free(library);
    return first_error;
}
