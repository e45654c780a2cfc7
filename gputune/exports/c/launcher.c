#include "prefix.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char* entry;
    unsigned grid[3], block[3], shared_bytes;
    int once, clears;
    int first_arg, arg_count, scalar_count; /* ARGS has its buffers' indices, or -1 - a scalar's; then its sizes' */
} launch_info;

typedef struct {
    const char* name;
    size_t cubin_bytes;
    uint32_t cubin_crc;
    int first_buffer, buffer_count, first_launch, launch_count, first_size, size_count, first_value, value_count;
} kernel_info;

typedef struct {
    int kernel, buffer;
    const char* symbol;
} constant_info;

/* The pieces of a layer share its name. Where their ranges overlap, the better kernel comes first. */
typedef struct {
    const char* name;
    int kernel;
} name_info;

/* TABLES */

struct prefix_library {
    CUmodule modules[KERNEL_COUNT + 1]; /* C has no empty arrays */
    CUfunction functions[LAUNCH_COUNT + 1];
    CUdeviceptr constants[CONSTANT_COUNT + 1];
};

/* What the driver needs of one launch, besides its launch_info. `args` points into the other arrays. */
typedef struct {
    unsigned grid[3];
    CUdeviceptr pointers[MOST_ARGS];
    long long scalars[MOST_ARGS];
    void* args[MOST_ARGS];
} launch_values;

static int is_kernel(int kernel) { return kernel >= 0 && kernel < KERNEL_COUNT; }

int prefix_kernel_count(void) { return KERNEL_COUNT; }

static int serves(int kernel, const long long* sizes, int count) {
    if (!is_kernel(kernel) || count != KERNELS[kernel].size_count || (count && !sizes)) return 0;
    const prefix_size* ranges = &SIZES[KERNELS[kernel].first_size];
    for (int i = 0; i < count; ++i)
        if (sizes[i] < ranges[i].lowest || sizes[i] > ranges[i].highest) return 0;
    return 1;
}

int prefix_find(const char* name) {
    int found = -1;
    for (size_t i = 0; name && i < sizeof NAMES / sizeof NAMES[0]; ++i) {
        if (strcmp(NAMES[i].name, name) != 0) continue;
        if (found >= 0) return -1;
        found = NAMES[i].kernel;
    }
    return found;
}

int prefix_find_sized(const char* name, const long long* sizes, int count) {
    for (size_t i = 0; name && i < sizeof NAMES / sizeof NAMES[0]; ++i)
        if (serves(NAMES[i].kernel, sizes, count) && strcmp(NAMES[i].name, name) == 0) return NAMES[i].kernel;
    return -1;
}

const char* prefix_kernel_name(int kernel) { return is_kernel(kernel) ? KERNELS[kernel].name : NULL; }

const prefix_buffer* prefix_buffers(int kernel, int* count) {
    if (count) *count = is_kernel(kernel) ? KERNELS[kernel].buffer_count : 0;
    return is_kernel(kernel) ? &BUFFERS[KERNELS[kernel].first_buffer] : NULL;
}

const prefix_size* prefix_sizes(int kernel, int* count) {
    const int found = is_kernel(kernel) ? KERNELS[kernel].size_count : 0;
    if (count) *count = found;
    return found ? &SIZES[KERNELS[kernel].first_size] : NULL;
}

const prefix_scalar* prefix_scalars(int kernel, int* count) {
    const int found = is_kernel(kernel) ? KERNELS[kernel].value_count : 0;
    if (count) *count = found;
    return found ? &SCALARS[KERNELS[kernel].first_value] : NULL;
}

/* Continues zlib's CRC-32, eight bytes at a time. The tables take microseconds, and sharing them would take a lock. */
static uint32_t checksum(uint32_t crc, const unsigned char* data, size_t size) {
    uint32_t table[8][256];
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t value = byte;
        for (int bit = 0; bit < 8; ++bit) value = value & 1 ? value >> 1 ^ 0xedb88320u : value >> 1;
        table[0][byte] = value;
    }
    for (int i = 1; i < 8; ++i)
        for (int byte = 0; byte < 256; ++byte)
            table[i][byte] = table[i - 1][byte] >> 8 ^ table[0][table[i - 1][byte] & 255];
    crc = ~crc;
    for (; size >= 8; size -= 8, data += 8)
        crc = table[7][(crc ^ data[0]) & 255] ^ table[6][(crc >> 8 ^ data[1]) & 255] ^
              table[5][(crc >> 16 ^ data[2]) & 255] ^ table[4][crc >> 24 ^ data[3]] ^ table[3][data[4]] ^
              table[2][data[5]] ^ table[1][data[6]] ^ table[0][data[7]];
    for (; size; --size, ++data) crc = crc >> 8 ^ table[0][(crc ^ *data) & 255];
    return ~crc;
}

static FILE* open_file(const char* folder, const char* name, const char* ending) {
    char path[4096];
    const int length = snprintf(path, sizeof path, "%s/%s%s", folder, name, ending);
    return length > 0 && (size_t)length < sizeof path ? fopen(path, "rb") : NULL;
}

/* The caller frees `image`, even after an error. */
static CUresult read_cubin(const char* folder, const kernel_info* kernel, unsigned char** image) {
    FILE* file = open_file(folder, kernel->name, ".cubin");
    *image = NULL;
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    *image = (unsigned char*)malloc(kernel->cubin_bytes + 1);
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (*image) {
        const size_t size = fread(*image, 1, kernel->cubin_bytes + 1, file);
        const int whole = size == kernel->cubin_bytes && checksum(0, *image, size) == kernel->cubin_crc;
        result = whole ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
    }
    fclose(file);
    return result;
}

static CUresult load_kernel(const unsigned char* image, int index, prefix_library* library) {
    const kernel_info* kernel = &KERNELS[index];
    CUmodule module;
    CUresult result = cuModuleLoadData(&module, image);
    if (result == CUDA_SUCCESS) library->modules[index] = module;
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
#if CONSTANT_COUNT
    for (int i = 0; result == CUDA_SUCCESS && i < CONSTANT_COUNT; ++i)
        if (CONSTANTS[i].kernel == index)
            result = cuModuleGetGlobal(&library->constants[i], NULL, module, CONSTANTS[i].symbol);
#endif
    return result;
}

/* Without `sizes`, the launch is that for the highest. */
static void describe(const kernel_info* kernel, int index, const CUdeviceptr* buffers, const long long* sizes,
                     launch_values* values) {
    const launch_info* launch = &LAUNCHES[index];
    for (int arg = 0; arg < launch->arg_count; ++arg) {
        const int which = ARGS[launch->first_arg + arg];
        values->pointers[arg] = which < 0 ? 0 : buffers[which];
        values->args[arg] = which < 0 ? (void*)SCALARS[kernel->first_value - 1 - which].tuned : &values->pointers[arg];
    }
    for (int arg = launch->arg_count; arg < launch->arg_count + launch->scalar_count; ++arg) {
        const int size = ARGS[launch->first_arg + arg];
        values->scalars[arg] = sizes ? sizes[size] : SIZES[kernel->first_size + size].highest;
        values->args[arg] = &values->scalars[arg];
    }
    memcpy(values->grid, launch->grid, sizeof values->grid);
    if (sizes) fit_grid(index, sizes, values->grid);
}

static CUresult run(const prefix_library* library, int index, const CUdeviceptr* buffers, const long long* sizes,
                    const void* const* scalars, CUstream stream, int once) {
    if (!library || !is_kernel(index) || !buffers) return CUDA_ERROR_INVALID_VALUE;
    const kernel_info* kernel = &KERNELS[index];
    const int end = kernel->first_launch + kernel->launch_count;

    /* Refuse before anything is queued. */
    for (int i = kernel->first_launch; i < end; ++i)
        for (int arg = 0; LAUNCHES[i].once == once && arg < LAUNCHES[i].arg_count; ++arg) {
            const int buffer = ARGS[LAUNCHES[i].first_arg + arg];
            if (buffer < 0) continue;
            if (!buffers[buffer] || buffers[buffer] % BUFFERS[kernel->first_buffer + buffer].alignment)
                return CUDA_ERROR_INVALID_VALUE;
        }

    CUresult result = CUDA_SUCCESS;
#if CONSTANT_COUNT
    for (int i = 0; result == CUDA_SUCCESS && i < CONSTANT_COUNT; ++i) {
        if (CONSTANTS[i].kernel != index) continue;
        const CUdeviceptr from = buffers[CONSTANTS[i].buffer];
        const size_t bytes = BUFFERS[kernel->first_buffer + CONSTANTS[i].buffer].bytes;
        if (from) result = cuMemcpyDtoDAsync(library->constants[i], from, bytes, stream);
        else if (!once) result = CUDA_ERROR_INVALID_VALUE;
    }
#endif
    for (int i = kernel->first_launch; result == CUDA_SUCCESS && i < end; ++i) {
        const launch_info* launch = &LAUNCHES[i];
        launch_values values;
        if (launch->once != once) continue;
        describe(kernel, i, buffers, sizes, &values);
        for (int arg = 0; scalars && arg < launch->arg_count; ++arg) {
            const int scalar = -1 - ARGS[launch->first_arg + arg];
            if (scalar >= 0 && scalars[scalar]) values.args[arg] = (void*)scalars[scalar];
        }
        result = cuLaunchKernel(library->functions[i], values.grid[0], values.grid[1], values.grid[2], launch->block[0],
                                launch->block[1], launch->block[2], launch->shared_bytes, stream, values.args, NULL);
    }
    return result;
}

CUresult prefix_repack(const prefix_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return run(library, kernel, buffers, NULL, NULL, stream, 1);
}

CUresult prefix_launch(const prefix_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return prefix_launch_sized(library, kernel, buffers, NULL, 0, stream);
}

CUresult prefix_launch_sized(const prefix_library* library, int kernel, const CUdeviceptr* buffers,
                             const long long* sizes, int count, CUstream stream) {
    return serves(kernel, sizes, count) ? run(library, kernel, buffers, sizes, NULL, stream, 0) : CUDA_ERROR_INVALID_VALUE;
}

CUresult prefix_launch_with(const prefix_library* library, int kernel, const CUdeviceptr* buffers,
                            const void* const* scalars, CUstream stream) {
    return serves(kernel, NULL, 0) ? run(library, kernel, buffers, NULL, scalars, stream, 0) : CUDA_ERROR_INVALID_VALUE;
}

CUresult prefix_unload(prefix_library* library) {
    CUresult first_error = CUDA_SUCCESS;
    for (int i = 0; library && i < KERNEL_COUNT; ++i) {
        const CUresult result = library->modules[i] ? cuModuleUnload(library->modules[i]) : CUDA_SUCCESS;
        if (first_error == CUDA_SUCCESS) first_error = result;
    }
    free(library);
    return first_error;
}
