#include "gputune.h"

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

enum { KERNEL_COUNT = 3, LAUNCH_COUNT = 3, MOST_ARGS = 5 };

static const kernel_info KERNELS[] = {
    {"broadcast_add_3x5x8_8_db92c54f6a", 5040, 2988132907UL, 0, 3, 0, 1, 0, 0, 0, 0},
    {"dense_3to4x4_3x4_783554e2dc", 8288, 1794845919UL, 3, 3, 1, 1, 0, 1, 0, 0},
    {"generated_57eac01e0ef8a0a8", 3752, 1251469932UL, 6, 4, 2, 1, 1, 1, 0, 0},
};

static const gputune_scalar SCALARS[] = {
    {"", "", 0, NULL},
};

#define CONSTANT_COUNT 0

static const gputune_buffer BUFFERS[] = {
    {"x", "float32", GPUTUNE_INPUT, 480u, 16},
    {"w", "float32", GPUTUNE_INPUT, 32u, 16},
    {"y", "float32", GPUTUNE_OUTPUT, 480u, 16},
    {"x", "float32", GPUTUNE_INPUT, 64u, 16},
    {"w", "float32", GPUTUNE_INPUT, 48u, 16},
    {"y", "float32", GPUTUNE_OUTPUT, 48u, 16},
    {"x0", "uint8", GPUTUNE_INPUT, 64u, 16},
    {"x1", "uint8", GPUTUNE_SCRATCH, 16u, 16},
    {"x2", "uint8", GPUTUNE_INPUT, 128u, 16},
    {"y", "uint8", GPUTUNE_OUTPUT, 64u, 16},
};

static const gputune_size SIZES[] = {
    {"rows", 3, 4},
    {"count", 1, 16},
};

static const launch_info LAUNCHES[] = {
    {"broadcast_add_3x5x8_8_db92c54f6a", {1, 1, 1}, {256, 1, 1}, 0, 0, 0, 0, 3, 0},
    {"dense_3to4x4_3x4_783554e2dc", {2, 1, 1}, {128, 1, 1}, 128, 0, 0, 3, 3, 1},
    {"generated_ba332028d0e4ba55", {1, 1, 1}, {256, 1, 1}, 0, 0, 0, 7, 4, 1},
};

static const int ARGS[] = {0, 1, 2, 0, 1, 2, 0, 0, 1, 2, 3, 0};

static const name_info NAMES[] = {
    {"broadcast_add_3x5x8_8_db92c54f6a", 0},
    {"dense_3to4x4_3x4_783554e2dc", 1},
    {"generated_57eac01e0ef8a0a8", 2},
};

static void fit_grid(int launch, const long long* sizes, unsigned* grid) {
    switch (launch) {
    case 2: grid[0] = (unsigned)(((sizes[0] + 256 - 1) / 256)); grid[1] = (unsigned)(1); grid[2] = (unsigned)(1); break;
    default: (void)sizes, (void)grid;
    }
}

struct gputune_library {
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

int gputune_kernel_count(void) { return KERNEL_COUNT; }

static int serves(int kernel, const long long* sizes, int count) {
    if (!is_kernel(kernel) || count != KERNELS[kernel].size_count || (count && !sizes)) return 0;
    const gputune_size* ranges = &SIZES[KERNELS[kernel].first_size];
    for (int i = 0; i < count; ++i)
        if (sizes[i] < ranges[i].lowest || sizes[i] > ranges[i].highest) return 0;
    return 1;
}

int gputune_find(const char* name) {
    int found = -1;
    for (size_t i = 0; name && i < sizeof NAMES / sizeof NAMES[0]; ++i) {
        if (strcmp(NAMES[i].name, name) != 0) continue;
        if (found >= 0) return -1;
        found = NAMES[i].kernel;
    }
    return found;
}

int gputune_find_sized(const char* name, const long long* sizes, int count) {
    for (size_t i = 0; name && i < sizeof NAMES / sizeof NAMES[0]; ++i)
        if (serves(NAMES[i].kernel, sizes, count) && strcmp(NAMES[i].name, name) == 0) return NAMES[i].kernel;
    return -1;
}

const char* gputune_kernel_name(int kernel) { return is_kernel(kernel) ? KERNELS[kernel].name : NULL; }

const gputune_buffer* gputune_buffers(int kernel, int* count) {
    if (count) *count = is_kernel(kernel) ? KERNELS[kernel].buffer_count : 0;
    return is_kernel(kernel) ? &BUFFERS[KERNELS[kernel].first_buffer] : NULL;
}

const gputune_size* gputune_sizes(int kernel, int* count) {
    const int found = is_kernel(kernel) ? KERNELS[kernel].size_count : 0;
    if (count) *count = found;
    return found ? &SIZES[KERNELS[kernel].first_size] : NULL;
}

const gputune_scalar* gputune_scalars(int kernel, int* count) {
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

static CUresult load_kernel(const unsigned char* image, int index, gputune_library* library) {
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

static CUresult run(const gputune_library* library, int index, const CUdeviceptr* buffers, const long long* sizes,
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

CUresult gputune_repack(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return run(library, kernel, buffers, NULL, NULL, stream, 1);
}

CUresult gputune_launch(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream) {
    return gputune_launch_sized(library, kernel, buffers, NULL, 0, stream);
}

CUresult gputune_launch_sized(const gputune_library* library, int kernel, const CUdeviceptr* buffers,
                             const long long* sizes, int count, CUstream stream) {
    return serves(kernel, sizes, count) ? run(library, kernel, buffers, sizes, NULL, stream, 0) : CUDA_ERROR_INVALID_VALUE;
}

CUresult gputune_launch_with(const gputune_library* library, int kernel, const CUdeviceptr* buffers,
                            const void* const* scalars, CUstream stream) {
    return serves(kernel, NULL, 0) ? run(library, kernel, buffers, NULL, scalars, stream, 0) : CUDA_ERROR_INVALID_VALUE;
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

/* Checks a loaded kernel against a sample of its right outputs, unless it has passed on this model of GPU. */
#include <sys/stat.h>

enum { NAME_BYTES = 256 };

typedef struct {
    const char* digest;    /* of its code */
    const char* passed_on; /* the GPU that it was tuned on, or NULL */
    int first_probe, probe_count;
} check_info;

/* One run. FILLS has a row for each of the kernel's buffers, and PROBE_SIZES for each of its sizes. */
typedef struct {
    int first_fill, first_size, first_sample, sample_count;
    int output, element_bytes, is_float;
    int counters; /* the buffer that has to end as zeros, as a model never clears it; or -1 */
} probe_info;

/* An input repeats `period` values that a hash draws from a list. Other buffers start as NaN. */
typedef struct {
    size_t bytes;
    const char* values;
    uint32_t value_count, value_bytes, seed, period;
} fill_info;

/* The bits of the lowest and the highest value that an output may have. */
typedef struct {
    size_t place;
    uint64_t low, high;
} sample_info;

static const check_info KERNEL_CHECKS[] = {
    {"edc3a60c00224817f5835c899529c9e3", NULL, 0, 1},
    {"38a383f99ed2fcb6b482dddec1c85055", NULL, 1, 2},
    {"330dd52a24a67fc5eb1a3dce4e35df8e", NULL, 3, 1},
};

static const probe_info PROBES[] = {
    {0, 0, 0, 120, 2, 4, 1, -1},
    {3, 0, 120, 9, 2, 4, 1, -1},
    {6, 1, 129, 12, 2, 4, 1, -1},
    {9, 2, 141, 16, 3, 4, 1, -1},
};

static const fill_info FILLS[] = {
    {480u, "\x38\x5e\x1e\x3e\xc0\x65\x26\xbe\xb8\xaa\x49\x3f\x78\x21\x04\x3e\x31\xae\x28\xbf\xe5\xba\xe3\x3e\x03\x50\xcd\x3f\xc3\x1d\x95\x3f\x92\x9a\x5d\xbf\x09\x3d\xc7\xbf\x58\x44\x44\xbf\xeb\x36\x50\x3d\x3a\x09\x37\xc0\x21\xcb\x89\xbe\xa1\x2a\xc4\xbf\xa5\x96\x66\xbf\xa1\x62\x2b\xbf\x22\x34\xc7\xbe\xfc\x9e\x01\x3f\x55\x24\xa4\x3f\x86\xe6\x21\xbe\xb6\x25\xd7\x3f\xae\x77\x51\xbf\xed\x60\xdd\x3e\xf4\x3f\x8e\x3f\x4b\xd5\xec\x3d\x16\x20\x6a\xbf\xc3\x1f\x91\xbf\xe3\x22\x10\xbf\x68\xad\x8a\x3e\x6f\xf6\x9e\xbf\xc2\xbc\x83\xbe\x38\x5e\x1e\xbe\xc0\x65\x26\x3e\xb8\xaa\x49\xbf\x78\x21\x04\xbe\x31\xae\x28\x3f\xe5\xba\xe3\xbe\x03\x50\xcd\xbf\xc3\x1d\x95\xbf\x92\x9a\x5d\x3f\x09\x3d\xc7\x3f\x58\x44\x44\x3f\xeb\x36\x50\xbd\x3a\x09\x37\x40\x21\xcb\x89\x3e\xa1\x2a\xc4\x3f\xa5\x96\x66\x3f\xa1\x62\x2b\x3f\x22\x34\xc7\x3e\xfc\x9e\x01\xbf\x55\x24\xa4\xbf\x86\xe6\x21\x3e\xb6\x25\xd7\xbf\xae\x77\x51\x3f\xed\x60\xdd\xbe\xf4\x3f\x8e\xbf\x4b\xd5\xec\xbd\x16\x20\x6a\x3f\xc3\x1f\x91\x3f\xe3\x22\x10\x3f\x68\xad\x8a\xbe\x6f\xf6\x9e\x3f\xc2\xbc\x83\x3e", 64, 4, 1048576, 65521},
    {32u, "\xd3\x1f\x22\xbe\x66\xac\x09\x3f\x5c\x91\x5a\x3e\xfc\xeb\xb4\x3e\xfb\x6e\x26\xbf\x47\xf9\x03\xbe\x0c\x90\x47\x3f\xfe\x13\xbe\x3f\xbc\x3f\xa0\xbf\xb3\xaf\xc0\x3f\x3b\x4c\xab\x3f\x71\xe2\x46\x3f\xb2\xa2\x86\x3e\xca\xd1\x9f\xbe\x3a\x92\xb9\x3f\x79\x7e\xf9\x3f\x19\x4e\xe5\x3f\x9c\x61\xa7\x3f\xa6\xf1\xb5\x3e\x43\xca\x99\xbf\xab\x20\x91\xbb\x6e\x1b\x27\x3f\x46\xfa\xa3\xbf\x8c\x28\xc9\x3e\x73\xd8\xda\x3e\xe1\x2d\x31\x3f\xbd\xb5\x96\xbf\x17\x70\x28\xbf\xed\x30\xde\xbe\x49\xe3\x94\xbf\x45\x61\xdd\x3f\x68\x78\xfc\xbe\xd3\x1f\x22\x3e\x66\xac\x09\xbf\x5c\x91\x5a\xbe\xfc\xeb\xb4\xbe\xfb\x6e\x26\x3f\x47\xf9\x03\x3e\x0c\x90\x47\xbf\xfe\x13\xbe\xbf\xbc\x3f\xa0\x3f\xb3\xaf\xc0\xbf\x3b\x4c\xab\xbf\x71\xe2\x46\xbf\xb2\xa2\x86\xbe\xca\xd1\x9f\x3e\x3a\x92\xb9\xbf\x79\x7e\xf9\xbf\x19\x4e\xe5\xbf\x9c\x61\xa7\xbf\xa6\xf1\xb5\xbe\x43\xca\x99\x3f\xab\x20\x91\x3b\x6e\x1b\x27\xbf\x46\xfa\xa3\x3f\x8c\x28\xc9\xbe\x73\xd8\xda\xbe\xe1\x2d\x31\xbf\xbd\xb5\x96\x3f\x17\x70\x28\x3f\xed\x30\xde\x3e\x49\xe3\x94\x3f\x45\x61\xdd\xbf\x68\x78\xfc\x3e", 64, 4, 2097152, 65519},
    {480u, NULL, 0, 0, 0, 0},
    {48u, "\x38\x5e\x1e\x3e\xc0\x65\x26\xbe\xb8\xaa\x49\x3f\x78\x21\x04\x3e\x31\xae\x28\xbf\xe5\xba\xe3\x3e\x03\x50\xcd\x3f\xc3\x1d\x95\x3f\x92\x9a\x5d\xbf\x09\x3d\xc7\xbf\x58\x44\x44\xbf\xeb\x36\x50\x3d\x3a\x09\x37\xc0\x21\xcb\x89\xbe\xa1\x2a\xc4\xbf\xa5\x96\x66\xbf\xa1\x62\x2b\xbf\x22\x34\xc7\xbe\xfc\x9e\x01\x3f\x55\x24\xa4\x3f\x86\xe6\x21\xbe\xb6\x25\xd7\x3f\xae\x77\x51\xbf\xed\x60\xdd\x3e\xf4\x3f\x8e\x3f\x4b\xd5\xec\x3d\x16\x20\x6a\xbf\xc3\x1f\x91\xbf\xe3\x22\x10\xbf\x68\xad\x8a\x3e\x6f\xf6\x9e\xbf\xc2\xbc\x83\xbe\x38\x5e\x1e\xbe\xc0\x65\x26\x3e\xb8\xaa\x49\xbf\x78\x21\x04\xbe\x31\xae\x28\x3f\xe5\xba\xe3\xbe\x03\x50\xcd\xbf\xc3\x1d\x95\xbf\x92\x9a\x5d\x3f\x09\x3d\xc7\x3f\x58\x44\x44\x3f\xeb\x36\x50\xbd\x3a\x09\x37\x40\x21\xcb\x89\x3e\xa1\x2a\xc4\x3f\xa5\x96\x66\x3f\xa1\x62\x2b\x3f\x22\x34\xc7\x3e\xfc\x9e\x01\xbf\x55\x24\xa4\xbf\x86\xe6\x21\x3e\xb6\x25\xd7\xbf\xae\x77\x51\x3f\xed\x60\xdd\xbe\xf4\x3f\x8e\xbf\x4b\xd5\xec\xbd\x16\x20\x6a\x3f\xc3\x1f\x91\x3f\xe3\x22\x10\x3f\x68\xad\x8a\xbe\x6f\xf6\x9e\x3f\xc2\xbc\x83\x3e", 64, 4, 1048576, 65521},
    {48u, "\xd3\x1f\xa2\xbd\x66\xac\x89\x3e\x5c\x91\xda\x3d\xfc\xeb\x34\x3e\xfb\x6e\xa6\xbe\x47\xf9\x83\xbd\x0c\x90\xc7\x3e\xfe\x13\x3e\x3f\xbc\x3f\x20\xbf\xb3\xaf\x40\x3f\x3b\x4c\x2b\x3f\x71\xe2\xc6\x3e\xb2\xa2\x06\x3e\xca\xd1\x1f\xbe\x3a\x92\x39\x3f\x79\x7e\x79\x3f\x19\x4e\x65\x3f\x9c\x61\x27\x3f\xa6\xf1\x35\x3e\x43\xca\x19\xbf\xab\x20\x11\xbb\x6e\x1b\xa7\x3e\x46\xfa\x23\xbf\x8c\x28\x49\x3e\x73\xd8\x5a\x3e\xe1\x2d\xb1\x3e\xbd\xb5\x16\xbf\x17\x70\xa8\xbe\xed\x30\x5e\xbe\x49\xe3\x14\xbf\x45\x61\x5d\x3f\x68\x78\x7c\xbe\xd3\x1f\xa2\x3d\x66\xac\x89\xbe\x5c\x91\xda\xbd\xfc\xeb\x34\xbe\xfb\x6e\xa6\x3e\x47\xf9\x83\x3d\x0c\x90\xc7\xbe\xfe\x13\x3e\xbf\xbc\x3f\x20\x3f\xb3\xaf\x40\xbf\x3b\x4c\x2b\xbf\x71\xe2\xc6\xbe\xb2\xa2\x06\xbe\xca\xd1\x1f\x3e\x3a\x92\x39\xbf\x79\x7e\x79\xbf\x19\x4e\x65\xbf\x9c\x61\x27\xbf\xa6\xf1\x35\xbe\x43\xca\x19\x3f\xab\x20\x11\x3b\x6e\x1b\xa7\xbe\x46\xfa\x23\x3f\x8c\x28\x49\xbe\x73\xd8\x5a\xbe\xe1\x2d\xb1\xbe\xbd\xb5\x16\x3f\x17\x70\xa8\x3e\xed\x30\x5e\x3e\x49\xe3\x14\x3f\x45\x61\x5d\xbf\x68\x78\x7c\x3e", 64, 4, 2097152, 65519},
    {36u, NULL, 0, 0, 0, 0},
    {64u, "\x38\x5e\x1e\x3e\xc0\x65\x26\xbe\xb8\xaa\x49\x3f\x78\x21\x04\x3e\x31\xae\x28\xbf\xe5\xba\xe3\x3e\x03\x50\xcd\x3f\xc3\x1d\x95\x3f\x92\x9a\x5d\xbf\x09\x3d\xc7\xbf\x58\x44\x44\xbf\xeb\x36\x50\x3d\x3a\x09\x37\xc0\x21\xcb\x89\xbe\xa1\x2a\xc4\xbf\xa5\x96\x66\xbf\xa1\x62\x2b\xbf\x22\x34\xc7\xbe\xfc\x9e\x01\x3f\x55\x24\xa4\x3f\x86\xe6\x21\xbe\xb6\x25\xd7\x3f\xae\x77\x51\xbf\xed\x60\xdd\x3e\xf4\x3f\x8e\x3f\x4b\xd5\xec\x3d\x16\x20\x6a\xbf\xc3\x1f\x91\xbf\xe3\x22\x10\xbf\x68\xad\x8a\x3e\x6f\xf6\x9e\xbf\xc2\xbc\x83\xbe\x38\x5e\x1e\xbe\xc0\x65\x26\x3e\xb8\xaa\x49\xbf\x78\x21\x04\xbe\x31\xae\x28\x3f\xe5\xba\xe3\xbe\x03\x50\xcd\xbf\xc3\x1d\x95\xbf\x92\x9a\x5d\x3f\x09\x3d\xc7\x3f\x58\x44\x44\x3f\xeb\x36\x50\xbd\x3a\x09\x37\x40\x21\xcb\x89\x3e\xa1\x2a\xc4\x3f\xa5\x96\x66\x3f\xa1\x62\x2b\x3f\x22\x34\xc7\x3e\xfc\x9e\x01\xbf\x55\x24\xa4\xbf\x86\xe6\x21\x3e\xb6\x25\xd7\xbf\xae\x77\x51\x3f\xed\x60\xdd\xbe\xf4\x3f\x8e\xbf\x4b\xd5\xec\xbd\x16\x20\x6a\x3f\xc3\x1f\x91\x3f\xe3\x22\x10\x3f\x68\xad\x8a\xbe\x6f\xf6\x9e\x3f\xc2\xbc\x83\x3e", 64, 4, 1048576, 65521},
    {48u, "\xd3\x1f\xa2\xbd\x66\xac\x89\x3e\x5c\x91\xda\x3d\xfc\xeb\x34\x3e\xfb\x6e\xa6\xbe\x47\xf9\x83\xbd\x0c\x90\xc7\x3e\xfe\x13\x3e\x3f\xbc\x3f\x20\xbf\xb3\xaf\x40\x3f\x3b\x4c\x2b\x3f\x71\xe2\xc6\x3e\xb2\xa2\x06\x3e\xca\xd1\x1f\xbe\x3a\x92\x39\x3f\x79\x7e\x79\x3f\x19\x4e\x65\x3f\x9c\x61\x27\x3f\xa6\xf1\x35\x3e\x43\xca\x19\xbf\xab\x20\x11\xbb\x6e\x1b\xa7\x3e\x46\xfa\x23\xbf\x8c\x28\x49\x3e\x73\xd8\x5a\x3e\xe1\x2d\xb1\x3e\xbd\xb5\x16\xbf\x17\x70\xa8\xbe\xed\x30\x5e\xbe\x49\xe3\x14\xbf\x45\x61\x5d\x3f\x68\x78\x7c\xbe\xd3\x1f\xa2\x3d\x66\xac\x89\xbe\x5c\x91\xda\xbd\xfc\xeb\x34\xbe\xfb\x6e\xa6\x3e\x47\xf9\x83\x3d\x0c\x90\xc7\xbe\xfe\x13\x3e\xbf\xbc\x3f\x20\x3f\xb3\xaf\x40\xbf\x3b\x4c\x2b\xbf\x71\xe2\xc6\xbe\xb2\xa2\x06\xbe\xca\xd1\x1f\x3e\x3a\x92\x39\xbf\x79\x7e\x79\xbf\x19\x4e\x65\xbf\x9c\x61\x27\xbf\xa6\xf1\x35\xbe\x43\xca\x19\x3f\xab\x20\x11\x3b\x6e\x1b\xa7\xbe\x46\xfa\x23\x3f\x8c\x28\x49\xbe\x73\xd8\x5a\xbe\xe1\x2d\xb1\xbe\xbd\xb5\x16\x3f\x17\x70\xa8\x3e\xed\x30\x5e\x3e\x49\xe3\x14\x3f\x45\x61\x5d\xbf\x68\x78\x7c\x3e", 64, 4, 2097152, 65519},
    {48u, NULL, 0, 0, 0, 0},
    {64u, "\x0d\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x0e\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00\x0f\x00\x00\x00\x00\x00\x00\x00\x0b\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x0e\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x0c\x00\x00\x00\x00\x00\x00\x00\x0b\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00\x0c\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00\x0f\x00\x00\x00\x00\x00\x00\x00\x0c\x00\x00\x00\x00\x00\x00\x00\x0f\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x0f\x00\x00\x00\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x00\x0d\x00\x00\x00\x00\x00\x00\x00\x0b\x00\x00\x00\x00\x00\x00\x00\x0b\x00\x00\x00\x00\x00\x00\x00\x06\x00\x00\x00\x00\x00\x00\x00", 64, 8, 1048576, 65521},
    {16u, NULL, 0, 0, 0, 0},
    {128u, "\xd3\x1f\x22\xbe\x66\xac\x09\x3f\x5c\x91\x5a\x3e\xfc\xeb\xb4\x3e\xfb\x6e\x26\xbf\x47\xf9\x03\xbe\x0c\x90\x47\x3f\xfe\x13\xbe\x3f\xbc\x3f\xa0\xbf\xb3\xaf\xc0\x3f\x3b\x4c\xab\x3f\x71\xe2\x46\x3f\xb2\xa2\x86\x3e\xca\xd1\x9f\xbe\x3a\x92\xb9\x3f\x79\x7e\xf9\x3f\x19\x4e\xe5\x3f\x9c\x61\xa7\x3f\xa6\xf1\xb5\x3e\x43\xca\x99\xbf\xab\x20\x91\xbb\x6e\x1b\x27\x3f\x46\xfa\xa3\xbf\x8c\x28\xc9\x3e\x73\xd8\xda\x3e\xe1\x2d\x31\x3f\xbd\xb5\x96\xbf\x17\x70\x28\xbf\xed\x30\xde\xbe\x49\xe3\x94\xbf\x45\x61\xdd\x3f\x68\x78\xfc\xbe\xd3\x1f\x22\x3e\x66\xac\x09\xbf\x5c\x91\x5a\xbe\xfc\xeb\xb4\xbe\xfb\x6e\x26\x3f\x47\xf9\x03\x3e\x0c\x90\x47\xbf\xfe\x13\xbe\xbf\xbc\x3f\xa0\x3f\xb3\xaf\xc0\xbf\x3b\x4c\xab\xbf\x71\xe2\x46\xbf\xb2\xa2\x86\xbe\xca\xd1\x9f\x3e\x3a\x92\xb9\xbf\x79\x7e\xf9\xbf\x19\x4e\xe5\xbf\x9c\x61\xa7\xbf\xa6\xf1\xb5\xbe\x43\xca\x99\x3f\xab\x20\x91\x3b\x6e\x1b\x27\xbf\x46\xfa\xa3\x3f\x8c\x28\xc9\xbe\x73\xd8\xda\xbe\xe1\x2d\x31\xbf\xbd\xb5\x96\x3f\x17\x70\x28\x3f\xed\x30\xde\x3e\x49\xe3\x94\x3f\x45\x61\xdd\xbf\x68\x78\xfc\x3e", 64, 4, 2097152, 65519},
    {64u, NULL, 0, 0, 0, 0},
};

static const long long PROBE_SIZES[] = {3, 4, 16, 0};

static const sample_info SAMPLES[] = {
    {0u, 0xbfd2b926, 0xbfd2b8d3}, {1u, 0xbfd1827c, 0xbfd18228}, {2u, 0xbe932147, 0xbe932004}, {3u, 0xbeb0ba79, 0xbeb0b937},
    {4u, 0xbec63368, 0xbec63224}, {5u, 0xbe804ff5, 0xbe804eb3}, {6u, 0x3ec8b2cc, 0x3ec8b410}, {7u, 0x3fd03db3, 0x3fd03e07},
    {8u, 0xbf2371f4, 0xbf237152}, {9u, 0xbe848e81, 0xbe848d3f}, {10u, 0xbfeb69da, 0xbfeb6987}, {11u, 0xbf50bdbe, 0xbf50bd1a},
    {12u, 0xbfc3057e, 0xbfc3052b}, {13u, 0x3ec22fec, 0x3ec23130}, {14u, 0x3fe8e58c, 0x3fe8e5df}, {15u, 0x3f439296, 0x3f43933a},
    {16u, 0xbf71b677, 0xbf71b5d3}, {17u, 0xbfd1827c, 0xbfd18228}, {18u, 0x3f35124c, 0x3f3512ef}, {19u, 0xc020c80b, 0xc020c7e0},
    {20u, 0xbefdadf0, 0xbefdacac}, {21u, 0xbc9e7ec1, 0xbc9e6abf}, {22u, 0xbecaba52, 0xbecab90e}, {23u, 0xbebebd5d, 0xbebebc1b},
    {24u, 0xbf71b677, 0xbf71b5d3}, {25u, 0xbfc2a2e9, 0xbfc2a295}, {26u, 0x3fb90bdf, 0x3fb90c32}, {27u, 0xc0636754, 0xc0636728},
    {28u, 0xbf1b6cfa, 0xbf1b6c57}, {29u, 0xbc9e7ec1, 0xbc9e6abf}, {30u, 0x3ed5d12c, 0x3ed5d270}, {31u, 0x3fb26943, 0x3fb26996},
    {32u, 0xc0068ae0, 0xc0068ab6}, {33u, 0xc05645a7, 0xc056457b}, {34u, 0x3fb2f8e5, 0x3fb2f938}, {35u, 0xc0636754, 0xc0636728},
    {36u, 0xbfe955f8, 0xbfe955a5}, {37u, 0xbf03ccdc, 0xbf03cc3a}, {38u, 0x3f052f69, 0x3f05300b}, {39u, 0x40032d7c, 0x40032da7},
    {40u, 0xbfee2185, 0xbfee2132}, {41u, 0xbf2060fd, 0xbf20605b}, {42u, 0xbfdb812d, 0xbfdb80da}, {43u, 0xc04c3a8a, 0xc04c3a5e},
    {44u, 0xbf460b12, 0xbf460a6f}, {45u, 0xbe2c240d, 0xbe2c218b}, {46u, 0x3ec8b2cc, 0x3ec8b410}, {47u, 0x3f1bd68c, 0x3f1bd72f},
    {48u, 0xbf9348b5, 0xbf934863}, {49u, 0xc05645a7, 0xc056457b}, {50u, 0xbf53eae7, 0xbf53ea44}, {51u, 0xc043df4c, 0xc043df21},
    {52u, 0xbf8d26ee, 0xbf8d269c}, {53u, 0x3fc682a6, 0x3fc682fa}, {54u, 0xbf1a498a, 0xbf1a48e8}, {55u, 0xbf9807c5, 0xbf980773},
    {56u, 0xbfa04c24, 0xbfa04bd1}, {57u, 0xbf8f9cf2, 0xbf8f9c9f}, {58u, 0xbfb33a93, 0xbfb33a40}, {59u, 0xc026eade, 0xc026eab3},
    {60u, 0xbf50ea0a, 0xbf50e967}, {61u, 0x3ff22dc3, 0x3ff22e16}, {62u, 0xbf0e26a6, 0xbf0e2604}, {63u, 0x3f61d5f3, 0x3f61d697},
    {64u, 0xbf9348b5, 0xbf934863}, {65u, 0xc0031eba, 0xc0031e90}, {66u, 0xc0412b4d, 0xc0412b22}, {67u, 0xbfb16d31, 0xbfb16cde},
    {68u, 0xbf6d55f9, 0xbf6d5556}, {69u, 0xbe8762d7, 0xbe876195}, {70u, 0xbf26cf0e, 0xbf26ce6c}, {71u, 0x3dd50e96, 0x3dd5139a},
    {72u, 0xbf083236, 0xbf083194}, {73u, 0xbf607c6e, 0xbf607bca}, {74u, 0x3de67378, 0x3de6787c}, {75u, 0xc00725ae, 0xc0072583},
    {76u, 0xbff32ea4, 0xbff32e51}, {77u, 0x3f4ee84b, 0x3f4ee8ee}, {78u, 0x3f94f3d6, 0x3f94f428}, {79u, 0x3f1f4441, 0x3f1f44e3},
    {80u, 0xbfae073d, 0xbfae06ea}, {81u, 0xc0594f24, 0xc0594ef8}, {82u, 0xbea4436b, 0xbea44228}, {83u, 0xc00725ae, 0xc0072583},
    {84u, 0xbe5a4bd4, 0xbe5a4950}, {85u, 0xbf83ee62, 0xbf83ee0f}, {86u, 0x3ec8b2cc, 0x3ec8b410}, {87u, 0xc0177a42, 0xc0177a18},
    {88u, 0xc081f739, 0xc081f723}, {89u, 0xc039c71c, 0xc039c6f1}, {90u, 0xbea4436b, 0xbea44228}, {91u, 0xc000002d, 0xc0000003},
    {92u, 0xc00dba9f, 0xc00dba75}, {93u, 0xbc0fe181, 0xbc0fb97f}, {94u, 0x3f83caaf, 0x3f83cb02}, {95u, 0x3f439296, 0x3f43933a},
    {96u, 0xbf4ffac7, 0xbf4ffa23}, {97u, 0xc094d82e, 0xc094d818}, {98u, 0x3f02da5b, 0x3f02dafd}, {99u, 0xc04c3a8a, 0xc04c3a5e},
    {100u, 0x3ef39e3c, 0x3ef39f80}, {101u, 0x3f6bc55d, 0x3f6bc601}, {102u, 0xbf827bd2, 0xbf827b7f}, {103u, 0x3eba670b, 0x3eba684d},
    {104u, 0xc081f739, 0xc081f723}, {105u, 0xc016afda, 0xc016afb0}, {106u, 0xbf38ab29, 0xbf38aa86}, {107u, 0xc00425fc, 0xc00425d2},
    {108u, 0xbf3573d7, 0xbf357334}, {109u, 0xbef7a1b8, 0xbef7a074}, {110u, 0xbe3a31a7, 0xbe3a2f25}, {111u, 0xbf9807c5, 0xbf980773},
    {112u, 0xbf2371f4, 0xbf237152}, {113u, 0xc05e39fd, 0xc05e39d2}, {114u, 0x3f3e0e5f, 0x3f3e0f02}, {115u, 0xbfe4b1eb, 0xbfe4b197},
    {116u, 0x3f157c76, 0x3f157d18}, {117u, 0x3e133ebb, 0x3e13413d}, {118u, 0x3ed79553, 0x3ed79697}, {119u, 0x3fb42dfc, 0x3fb42e4e},
    {0u, 0xb6c00000, 0x36c00000}, {1u, 0x3f1339c0, 0x3f133a82}, {2u, 0xb6c00000, 0x36c00000}, {3u, 0xb6c00000, 0x36c00000},
    {4u, 0xb6c00000, 0x36c00000}, {5u, 0xb6c00000, 0x36c00000}, {6u, 0xb6c00000, 0x36c00000}, {7u, 0x3ebe33a9, 0x3ebe352b},
    {8u, 0xb6c00000, 0x36c00000}, {0u, 0xb6c00000, 0x36c00000}, {1u, 0x3f1339c0, 0x3f133a82}, {2u, 0xb6c00000, 0x36c00000},
    {3u, 0xb6c00000, 0x36c00000}, {4u, 0xb6c00000, 0x36c00000}, {5u, 0xb6c00000, 0x36c00000}, {6u, 0xb6c00000, 0x36c00000},
    {7u, 0x3ebe33a9, 0x3ebe352b}, {8u, 0xb6c00000, 0x36c00000}, {9u, 0x3ec039ba, 0x3ec03b3d}, {10u, 0x3eefb2fa, 0x3eefb47e},
    {11u, 0xb6c00000, 0x36c00000}, {0u, 0xbfa08e3e, 0xbf9ff13a}, {1u, 0x3edd5f97, 0x3edf0243}, {2u, 0xbf952ef4, 0xbf94979e},
    {3u, 0xbf9a1728, 0xbf997d5e}, {4u, 0xbf9a1728, 0xbf997d5e}, {5u, 0xbfe5addf, 0xbfe4ee53}, {6u, 0xbe237bef, 0xbe20c3b7},
    {7u, 0xbff9e34b, 0xbff919a7}, {8u, 0xbf9a1728, 0xbf997d5e}, {9u, 0xbfe5addf, 0xbfe4ee53}, {10u, 0xbe237bef, 0xbe20c3b7},
    {11u, 0xbff9e34b, 0xbff919a7}, {12u, 0xbfa08e3e, 0xbf9ff13a}, {13u, 0x3edd5f97, 0x3edf0243}, {14u, 0xbf952ef4, 0xbf94979e},
    {15u, 0xbf9a1728, 0xbf997d5e},
};

static const char FAILED_CHECK[] =
    "the kernel %s gives wrong values on %s, so it is not used. Tune on this GPU and export again. Please report it "
    "to gputune's maintainers, with this message and the output of `gputune doctor --kernels`.";

static CUresult fill_buffer(CUdeviceptr start, const fill_info* fill) {
    if (!fill->values) return cuMemsetD8Async(start, 0xff, fill->bytes, NULL);
    size_t done = (size_t)fill->period * fill->value_bytes;
    char* block = (char*)malloc(done);
    if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
    for (uint32_t i = 0; i < fill->period; ++i) {
        uint32_t mixed = (i + fill->seed) * 2654435761u;
        mixed = (mixed ^ mixed >> 16) * 2246822519u;
        const uint32_t drawn = (mixed ^ mixed >> 13) % fill->value_count;
        memcpy(block + i * fill->value_bytes, fill->values + drawn * fill->value_bytes, fill->value_bytes);
    }
    CUresult result = cuMemcpyHtoD(start, block, done < fill->bytes ? done : fill->bytes);
    free(block);
    for (; !result && done < fill->bytes; done *= 2)
        result = cuMemcpyDtoDAsync(start + done, start, done < fill->bytes - done ? done : fill->bytes - done, NULL);
    return result;
}

/* A number that rises with the value, for floats of any width. NaNs lie beyond the infinities. */
static uint64_t rank_of(uint64_t bits, const probe_info* probe) {
    const uint64_t sign = (uint64_t)1 << (8 * probe->element_bytes - 1);
    return probe->is_float && bits & sign ? sign - (bits ^ sign) : probe->is_float ? sign + bits : bits;
}

static CUresult compare_sample(CUdeviceptr output, const probe_info* probe) {
    for (int i = 0; i < probe->sample_count; ++i) {
        const sample_info* sample = &SAMPLES[probe->first_sample + i];
        const size_t bytes = (size_t)probe->element_bytes;
        uint64_t bits = 0; /* every CUDA host is little-endian */
        const CUresult result = cuMemcpyDtoH(&bits, output + sample->place * bytes, bytes);
        if (result) return result;
        const uint64_t got = rank_of(bits, probe);
        if (got < rank_of(sample->low, probe) || got > rank_of(sample->high, probe)) return CUDA_ERROR_ASSERT;
    }
    return CUDA_SUCCESS;
}

static CUresult require_zeros(CUdeviceptr start, size_t bytes) {
    char* copy = (char*)malloc(bytes);
    CUresult result = copy ? cuMemcpyDtoH(copy, start, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; !result && i < bytes; ++i)
        if (copy[i]) result = CUDA_ERROR_ASSERT;
    free(copy);
    return result;
}

static CUresult run_probe(const gputune_library* library, int index, const probe_info* probe) {
    const kernel_info* kernel = &KERNELS[index];
    CUdeviceptr* buffers = (CUdeviceptr*)calloc((size_t)kernel->buffer_count, sizeof *buffers);
    if (!buffers) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; !result && i < kernel->buffer_count; ++i) {
        CUdeviceptr start;
        result = cuMemAlloc(&start, FILLS[probe->first_fill + i].bytes);
        if (!result) result = fill_buffer(buffers[i] = start, &FILLS[probe->first_fill + i]);
    }
    if (!result) result = gputune_repack(library, index, buffers, NULL);
    if (!result)
        result = gputune_launch_sized(library, index, buffers, &PROBE_SIZES[probe->first_size], kernel->size_count, NULL);
    /* After an error too: queued work may use what is about to be freed. */
    const CUresult waited = cuStreamSynchronize(NULL);
    if (!result) result = waited ? waited : compare_sample(buffers[probe->output], probe);
    if (!result && probe->counters >= 0)
        result = require_zeros(buffers[probe->counters], FILLS[probe->first_fill + probe->counters].bytes);
    for (int i = 0; i < kernel->buffer_count; ++i)
        if (buffers[i]) cuMemFree(buffers[i]);
    free(buffers);
    return result;
}

/* The file in gputune's cache that has a kernel's verdict on a model of GPU. Gives 0 if there is no cache. */
static int verdict_path(char* path, size_t room, const char* digest, const char* gpu, const char* verdict) {
    static const char* const places[][2] = {
        {"GPUTUNE_CACHE", ""}, {"XDG_CACHE_HOME", "/gputune"}, {"HOME", "/.cache/gputune"}};
    const unsigned long model = checksum(0, (const unsigned char*)gpu, strlen(gpu));
    for (int i = 0; i < 3; ++i) {
        const char* folder = getenv(places[i][0]);
        if (!folder || !*folder) continue;
        const int length = snprintf(path, room, "%s%s/%s.%08lx.%s", folder, places[i][1], digest, model, verdict);
        return length > 0 && (size_t)length < room;
    }
    return 0;
}

/* Where it cannot be written, the next load checks again. */
static void write_verdict(char* path) {
    for (char* slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE* file = fopen(path, "w");
    if (file) fclose(file);
}

/* CUDA_ERROR_ASSERT says that it failed. `gpu` gets the name of the GPU's model. */
static CUresult check_kernel(const gputune_library* library, int index, char gpu[NAME_BYTES]) {
    const check_info* check = &KERNEL_CHECKS[index];
    CUdevice device;
    char path[4096];
    struct stat status;
    CUresult result = cuCtxGetDevice(&device);
    if (!result) result = cuDeviceGetName(gpu, NAME_BYTES, device);
    if (result || (check->passed_on && strcmp(check->passed_on, gpu) == 0)) return result;
    if (verdict_path(path, sizeof path, check->digest, gpu, "failed") && stat(path, &status) == 0)
        return CUDA_ERROR_ASSERT; /* in Python, which compares more */
    const int has_cache = verdict_path(path, sizeof path, check->digest, gpu, "passed");
    if (has_cache && stat(path, &status) == 0) return CUDA_SUCCESS;
    if (!check->probe_count) {
        fprintf(stderr, "gputune: %s has not been checked on %s; tune it there.\n", KERNELS[index].name, gpu);
        return CUDA_SUCCESS;
    }
    for (int i = 0; !result && i < check->probe_count; ++i)
        result = run_probe(library, index, &PROBES[check->first_probe + i]);
    if (!result && has_cache) write_verdict(path);
    return result;
}

CUresult gputune_load(const char* folder, gputune_library** library) {
    if (!folder || !library) return CUDA_ERROR_INVALID_VALUE;
    *library = (gputune_library*)calloc(1, sizeof **library);
    CUresult result = *library ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; result == CUDA_SUCCESS && i < KERNEL_COUNT; ++i) {
        unsigned char* image;
        char gpu[NAME_BYTES] = "";
        result = read_cubin(folder, &KERNELS[i], &image);
        if (result == CUDA_SUCCESS) result = load_kernel(image, i, *library);
        free(image);
        if (result == CUDA_SUCCESS) result = check_kernel(*library, i, gpu);
        if (result == CUDA_ERROR_ASSERT) fprintf(stderr, FAILED_CHECK, KERNELS[i].name, gpu), fputc('\n', stderr);
    }
    if (result != CUDA_SUCCESS) {
        gputune_unload(*library);
        *library = NULL;
    }
    return result;
}

/* The model's tables, its ports, and errors. */
#include <stdarg.h>

#include "gputune_model.h"

/* Each pool is one allocation. KEPT and FREED hold the model's weights, of which only the setup reads the latter.
 * The rest belong to a context, with one pool for each input and then each output. */
enum { NOWHERE, KEPT, FREED, ARENA, ZEROED, PORTS };

typedef struct {
    int pool;
    size_t offset;
} place_info;

/* The weights' file is these parts, end to end. */
typedef struct {
    size_t bytes;
    place_info place;
} part_info;

typedef struct {
    int kernel, repacks, first_place;
    int sizes; /* a formula, for evaluate() */
} call_info;

/* The first call whose kernel serves its sizes runs. The step has a node for each launch of its longest call. */
typedef struct {
    int first_call, call_count, node_count;
} step_info;

typedef struct {
    long long lowest, highest;
} bound_info;

/* The steps for the sizes within its bounds. SHAPES has each port's formula. */
typedef struct {
    int first_bound, first_shape, first_step, step_count, node_count;
} route_info;

enum {
    INPUT_COUNT = 1,
    PORT_COUNT = 2,
    POOL_COUNT = 7,
    MODEL_SIZE_COUNT = 1,
    MODEL_KERNEL_COUNT = 2,
    ROUTE_COUNT = 1,
    SETUP_COUNT = 0,
    PART_COUNT = 3,
    CHECK_COUNT = 1,
    FAULT_BYTES = 16,
    MOST_BUFFERS = 4,
    MOST_VALUES = 3,
    MOST_SHARED_BYTES = 128,
    CAPABILITY = 70
};

static const char WEIGHTS_FILE[] = "model.safetensors";
static const uint32_t WEIGHTS_CRC = 4134230428u;
static const size_t POOL_BYTES[] = {0u, 512u, 0u, 64u, 256u, 64u, 48u};
static const int MODEL_KERNELS[] = {1, 2};

static const gputune_port PORT_LIST[] = {
    {"ids", "int64", 2, 8, 64u},
    {"Relu3_0", "float32", 3, 4, 48u},
};

static const gputune_size MODEL_SIZES[] = {
    {"length", 5, 8},
};

static const char* const CHECKS[] = {
    "node \047Gather0_0\047 indexes 8 rows\054 and got an index outside",
};

static const part_info PARTS[] = {
    {144u, {NOWHERE, 0}},
    {128u, {KEPT, 0u}},
    {48u, {KEPT, 256u}},
};

static int evaluate(int formula, const long long* sizes, long long* values) {
    switch (formula) {
    case 0: values[0] = -4 * ((-1 * sizes[0]) / (2) - ((-1 * sizes[0]) % (2) < 0)); return 1;
    case 1: values[0] = -1 * ((-1 * sizes[0]) / (2) - ((-1 * sizes[0]) % (2) < 0)); return 1;
    case 2: values[0] = 1; values[1] = sizes[0]; return 2;
    case 3: values[0] = 1; values[1] = -1 * ((-1 * sizes[0]) / (2) - ((-1 * sizes[0]) % (2) < 0)); values[2] = 3; return 3;
    default: (void)sizes, (void)values; return 0;
    }
}

static const int SHAPES[] = {
    2,
    3,
};

static const bound_info BOUNDS[] = {
    {5, 8},
};

static const place_info PLACES[] = {
    {PORTS + 0, 0},
    {ZEROED, 0u},
    {KEPT, 0u},
    {ARENA, 0u},
    {ARENA, 0u},
    {KEPT, 256u},
    {PORTS + 1, 0},
};

static const call_info SETUP[] = {
    {0, 0, 0, 0},
};

static const call_info CALLS[] = {
    {2, 0, 0, 0},
    {1, 0, 4, 1},
};

static const step_info STEPS[] = {
    {0, 1, 1},
    {1, 1, 1},
};

static const route_info ROUTES[] = {
    {0, 0, 0, 2, 2},
};

static gputune_status fail(gputune_error* error, gputune_status status, const char* format, ...) {
    if (error) {
        va_list values;
        va_start(values, format);
        vsnprintf(error->message, sizeof error->message, format, values);
        va_end(values);
        error->status = status;
        error->driver = CUDA_SUCCESS;
    }
    return status;
}

/* `doing` and `what` continue the words "failed to". */
static gputune_status checked(CUresult result, gputune_error* error, const char* doing, const char* what) {
    const char* name = NULL;
    if (result == CUDA_SUCCESS) return GPUTUNE_OK;
    if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
    const gputune_status status = result == CUDA_ERROR_OUT_OF_MEMORY        ? GPUTUNE_OUT_OF_MEMORY
                                 : result == CUDA_ERROR_NO_BINARY_FOR_GPU ? GPUTUNE_WRONG_GPU
                                                                          : GPUTUNE_DRIVER_ERROR;
    fail(error, status, "the driver failed to %s %s: %s", doing, what, name);
    if (error) error->driver = result;
    return status;
}

static gputune_status no_host_memory(gputune_error* error, const char* what) {
    return fail(error, GPUTUNE_OUT_OF_MEMORY, "too little memory on the host for %s", what);
}

static gputune_status choose_route(const long long* sizes, int count, int* route, gputune_error* error) {
    if (count != MODEL_SIZE_COUNT || (count && !sizes))
        return fail(error, GPUTUNE_BAD_ARGUMENT, "the model takes %d sizes, not %d", MODEL_SIZE_COUNT,
                    sizes ? count : 0);
    for (int i = 0; i < count; ++i)
        if (sizes[i] < MODEL_SIZES[i].lowest || sizes[i] > MODEL_SIZES[i].highest)
            return fail(error, GPUTUNE_SIZE_OUT_OF_RANGE, "%s is %lld, outside its range %lld..%lld",
                        MODEL_SIZES[i].name, sizes[i], MODEL_SIZES[i].lowest, MODEL_SIZES[i].highest);
    for (*route = 0; *route < ROUTE_COUNT; ++*route) {
        const bound_info* bounds = &BOUNDS[ROUTES[*route].first_bound];
        int held = 0;
        while (held < count && sizes[held] >= bounds[held].lowest && sizes[held] <= bounds[held].highest) ++held;
        if (held == count) return GPUTUNE_OK;
    }
    return fail(error, GPUTUNE_SIZE_OUT_OF_RANGE, "the model has no steps for these sizes");
}

static int port_number(const gputune_port* port) {
    for (int i = 0; i < PORT_COUNT; ++i)
        if (port == &PORT_LIST[i]) return i;
    return -1;
}

const gputune_port* gputune_model_inputs(int* count) {
    if (count) *count = INPUT_COUNT;
    return PORT_LIST;
}

const gputune_port* gputune_model_outputs(int* count) {
    if (count) *count = PORT_COUNT - INPUT_COUNT;
    return PORT_LIST + INPUT_COUNT;
}

const gputune_size* gputune_model_sizes(int* count) {
    if (count) *count = MODEL_SIZE_COUNT;
    return MODEL_SIZES;
}

gputune_status gputune_model_shape(const gputune_port* port, const long long* sizes, int count, long long* shape,
                                 size_t* bytes, gputune_error* error) {
    long long lengths[MOST_VALUES];
    int route = 0;
    const int number = port_number(port);
    if (number < 0) return fail(error, GPUTUNE_BAD_ARGUMENT, "the port is not one of the model's inputs or outputs");
    const gputune_status status = choose_route(sizes, count, &route, error);
    if (status) return status;
    const int rank = evaluate(SHAPES[ROUTES[route].first_shape + number], sizes, lengths);
    if (bytes) *bytes = port->element_bytes;
    for (int axis = 0; axis < rank; ++axis) {
        if (shape) shape[axis] = lengths[axis];
        if (bytes) *bytes *= (size_t)lengths[axis];
    }
    return GPUTUNE_OK;
}

/* Opening and closing the model. */
enum { CHUNK_BYTES = 4 << 20 }; /* of the weights, on their way from the file to the GPU */

struct gputune_model {
    CUcontext cuda;
    gputune_library* library; /* with only the model's kernels loaded */
    CUdeviceptr pools[POOL_COUNT];
};

/* An empty pool gets a byte, as the driver refuses 0, and a kernel may be handed an empty array. */
static gputune_status allocate(CUdeviceptr* pools, int pool, const char* what, gputune_error* error) {
    CUdeviceptr start;
    const CUresult result = cuMemAlloc(&start, POOL_BYTES[pool] ? POOL_BYTES[pool] : 1);
    const gputune_status status = checked(result, error, "allocate", what);
    if (!status) pools[pool] = start;
    if (status == GPUTUNE_OUT_OF_MEMORY && error)
        snprintf(error->message, sizeof error->message, "too little memory on the GPU for %.400s: %zu bytes", what,
                 POOL_BYTES[pool]);
    return status;
}

static void locate(const call_info* call, const CUdeviceptr* pools, CUdeviceptr* buffers) {
    for (int i = 0; i < KERNELS[call->kernel].buffer_count; ++i)
        buffers[i] = pools[PLACES[call->first_place + i].pool] + PLACES[call->first_place + i].offset;
}

/* A cubin runs on its own major version, from its minor version on. */
static gputune_status check_gpu(gputune_error* error) {
    CUdevice device = 0;
    int major = 0, minor = 0, shared_bytes = 0;
    CUresult result = cuCtxGetDevice(&device);
    if (!result) result = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (!result) result = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    if (!result)
        result = cuDeviceGetAttribute(&shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    if (result || MODEL_KERNEL_COUNT == 0) return checked(result, error, "describe", "the GPU");
    if (major != CAPABILITY / 10 || minor < CAPABILITY % 10)
        return fail(error, GPUTUNE_WRONG_GPU, "the model was exported for sm_%d, and this GPU is sm_%d%d", CAPABILITY,
                    major, minor);
    if (shared_bytes < MOST_SHARED_BYTES)
        return fail(error, GPUTUNE_WRONG_GPU, "the model needs %d bytes of shared memory, and this GPU allows %d",
                    MOST_SHARED_BYTES, shared_bytes);
    return GPUTUNE_OK;
}

static gputune_status bad_file(gputune_error* error, const char* folder, const char* name, const char* ending,
                              int opens) {
    return fail(error, GPUTUNE_DAMAGED_FOLDER, "%s%s %s, in %s", name, ending,
                opens ? "does not match its checksum: it is damaged, or from another export" : "cannot be opened",
                folder);
}

static gputune_status load_cubin(const char* folder, int kernel, gputune_library* library, gputune_error* error) {
    unsigned char* image;
    const char* name = KERNELS[kernel].name;
    const CUresult read = read_cubin(folder, &KERNELS[kernel], &image);
    gputune_status status;
    if (read == CUDA_SUCCESS) status = checked(load_kernel(image, kernel, library), error, "load", name);
    else if (read == CUDA_ERROR_OUT_OF_MEMORY) status = no_host_memory(error, name);
    else status = bad_file(error, folder, name, ".cubin", read != CUDA_ERROR_FILE_NOT_FOUND);
    free(image);
    if (status) return status;
    char gpu[NAME_BYTES] = "";
    const CUresult result = check_kernel(library, kernel, gpu);
    if (result == CUDA_ERROR_ASSERT) return fail(error, GPUTUNE_FAILED_CHECK, FAILED_CHECK, name, gpu);
    return checked(result, error, "check", name);
}

/* The checksum is known only at the end, but no kernel has read the weights by then. */
static gputune_status upload_weights(const char* folder, const CUdeviceptr* pools, gputune_error* error) {
    FILE* file = open_file(folder, WEIGHTS_FILE, "");
    if (!file) return bad_file(error, folder, WEIGHTS_FILE, "", 0);
    unsigned char* chunk = (unsigned char*)malloc(CHUNK_BYTES);
    gputune_status status = chunk ? GPUTUNE_OK : no_host_memory(error, "reading the weights");
    uint32_t crc = 0;
    for (const part_info* part = PARTS; !status && part < PARTS + PART_COUNT; ++part)
        for (size_t done = 0; !status && done < part->bytes; done += CHUNK_BYTES) {
            const size_t bytes = part->bytes - done < (size_t)CHUNK_BYTES ? part->bytes - done : (size_t)CHUNK_BYTES;
            const CUdeviceptr to = pools[part->place.pool] + part->place.offset + done;
            if (fread(chunk, 1, bytes, file) != bytes) {
                status = bad_file(error, folder, WEIGHTS_FILE, "", 1);
                break;
            }
            crc = checksum(crc, chunk, bytes);
            if (part->place.pool != NOWHERE) status = checked(cuMemcpyHtoD(to, chunk, bytes), error, "copy", "weights");
        }
    if (!status && (crc != WEIGHTS_CRC || fgetc(file) != EOF)) status = bad_file(error, folder, WEIGHTS_FILE, "", 1);
    free(chunk);
    fclose(file);
    return status;
}

static gputune_status load_files(const char* folder, gputune_model* model, gputune_error* error) {
    model->library = (gputune_library*)calloc(1, sizeof *model->library);
    gputune_status status = model->library ? GPUTUNE_OK : no_host_memory(error, "the model");
    for (int i = 0; !status && i < MODEL_KERNEL_COUNT; ++i)
        status = load_cubin(folder, MODEL_KERNELS[i], model->library, error);
    if (!status) status = allocate(model->pools, KEPT, "the weights", error);
    if (!status) status = allocate(model->pools, FREED, "the weights that are to be repacked", error);
    if (!status) status = upload_weights(folder, model->pools, error);
    for (int i = 0; !status && i < SETUP_COUNT; ++i) {
        CUdeviceptr buffers[MOST_BUFFERS];
        locate(&SETUP[i], model->pools, buffers);
        status = checked(gputune_repack(model->library, SETUP[i].kernel, buffers, NULL), error, "repack the weights of",
                         KERNELS[SETUP[i].kernel].name);
    }
    /* After an error too: queued work may use what is about to be freed. */
    const CUresult waited = cuStreamSynchronize(NULL);
    if (model->pools[FREED]) cuMemFree(model->pools[FREED]);
    model->pools[FREED] = 0;
    return status ? status : checked(waited, error, "prepare", "the weights");
}

gputune_status gputune_model_open(const char* folder, gputune_model** model, gputune_error* error) {
    CUcontext cuda = NULL;
    if (model) *model = NULL;
    if (!folder || !model) return fail(error, GPUTUNE_BAD_ARGUMENT, "the folder or the place for the model is NULL");
    gputune_status status = checked(cuCtxGetCurrent(&cuda), error, "find", "the current CUDA context");
    if (!status && !cuda) status = fail(error, GPUTUNE_BAD_ARGUMENT, "this thread has no current CUDA context");
    if (!status) status = check_gpu(error);
    if (status) return status;
    gputune_model* made = (gputune_model*)calloc(1, sizeof *made);
    if (!made) return no_host_memory(error, "the model");
    made->cuda = cuda;
    status = load_files(folder, made, error);
    if (status) gputune_model_close(made);
    else *model = made;
    return status;
}

void gputune_model_close(gputune_model* model) {
    CUcontext popped;
    if (!model) return;
    const CUresult pushed = cuCtxPushCurrent(model->cuda);
    if (model->pools[KEPT]) cuMemFree(model->pools[KEPT]);
    gputune_unload(model->library);
    if (pushed == CUDA_SUCCESS) cuCtxPopCurrent(&popped);
    free(model);
}

/* Contexts. Each route is a CUDA graph, a chain of kernel nodes, which is updated in place when the sizes change. */
typedef struct {
    CUgraphNode handle;
    int enabled;
} graph_node;

typedef struct {
    CUgraph graph; /* kept, as its nodes are the handles for updates */
    CUgraphExec executable;
    graph_node* nodes;
    long long sizes[MODEL_SIZE_COUNT + 1];
    int fits; /* its nodes are those for `sizes`; not so after an update that failed */
} route_graph;

struct gputune_context {
    const gputune_model* model;
    CUdeviceptr pools[POOL_COUNT];
    void* faults; /* pinned, for a copy of the start of the zeroed pool */
    route_graph graphs[ROUTE_COUNT];
};

/* A step at some sizes. */
typedef struct {
    const call_info* call;
    long long sizes[MOST_VALUES]; /* the kernel's */
} chosen_call;

static int choose_call(const step_info* step, const long long* sizes, chosen_call* chosen) {
    for (int i = 0; i < step->call_count; ++i) {
        chosen->call = &CALLS[step->first_call + i];
        memset(chosen->sizes, 0, sizeof chosen->sizes);
        if (serves(chosen->call->kernel, chosen->sizes, evaluate(chosen->call->sizes, sizes, chosen->sizes))) return 1;
    }
    return 0;
}

/* The call's n-th launch, or -1. Counters lie in the zeroed pool, and need no launch that clears them. */
static int nth_launch(const call_info* call, int n) {
    const kernel_info* kernel = &KERNELS[call->kernel];
    for (int i = kernel->first_launch; i < kernel->first_launch + kernel->launch_count; ++i)
        if (!LAUNCHES[i].clears && (call->repacks || !LAUNCHES[i].once) && n-- == 0) return i;
    return -1;
}

/* `node` points into `values`. */
static void describe_node(const gputune_context* context, const chosen_call* chosen, int launch, launch_values* values,
                          CUDA_KERNEL_NODE_PARAMS* node) {
    CUdeviceptr buffers[MOST_BUFFERS];
    locate(chosen->call, context->pools, buffers);
    describe(&KERNELS[chosen->call->kernel], launch, buffers, chosen->sizes, values);
    memset(node, 0, sizeof *node);
    node->func = context->model->library->functions[launch];
    node->gridDimX = values->grid[0];
    node->gridDimY = values->grid[1];
    node->gridDimZ = values->grid[2];
    node->blockDimX = LAUNCHES[launch].block[0];
    node->blockDimY = LAUNCHES[launch].block[1];
    node->blockDimZ = LAUNCHES[launch].block[2];
    node->sharedMemBytes = LAUNCHES[launch].shared_bytes;
    node->kernelParams = values->args;
}

/* Touches only the nodes that differ. Runs that are already queued keep the old ones. */
static CUresult fit_graph(const gputune_context* context, const route_info* route, route_graph* graph,
                          const long long* sizes) {
    graph_node* node = graph->nodes;
    const int known = graph->fits;
    graph->fits = 0;
    for (int at = 0; at < route->step_count; ++at) {
        const step_info* step = &STEPS[route->first_step + at];
        chosen_call now, before;
        if (!choose_call(step, sizes, &now)) return CUDA_ERROR_INVALID_VALUE;
        const int same = known && choose_call(step, graph->sizes, &before) && now.call == before.call &&
                         memcmp(now.sizes, before.sizes, sizeof now.sizes) == 0;
        for (int n = 0; n < step->node_count; ++n, ++node) {
            const int launch = nth_launch(now.call, n), wanted = launch >= 0;
            CUresult result = CUDA_SUCCESS;
            if (wanted && !same) {
                launch_values values;
                CUDA_KERNEL_NODE_PARAMS described;
                describe_node(context, &now, launch, &values, &described);
                result = cuGraphExecKernelNodeSetParams(graph->executable, node->handle, &described);
            }
            if (!result && node->enabled != wanted)
                result = cuGraphNodeSetEnabled(graph->executable, node->handle, (unsigned)wanted);
            if (result) return result;
            node->enabled = wanted;
        }
    }
    for (int i = 0; i < MODEL_SIZE_COUNT; ++i) graph->sizes[i] = sizes[i];
    graph->fits = 1;
    return CUDA_SUCCESS;
}

/* For the route's highest sizes. A node that they do not need starts as a copy of another, and is then disabled. */
static CUresult build_graph(const gputune_context* context, const route_info* route, route_graph* graph) {
    CUgraph made;
    CUgraphExec executable;
    graph_node* node = graph->nodes;
    for (int i = 0; i < MODEL_SIZE_COUNT; ++i) graph->sizes[i] = BOUNDS[route->first_bound + i].highest;
    CUresult result = cuGraphCreate(&made, 0);
    if (result) return result;
    graph->graph = made;
    for (int at = 0; at < route->step_count; ++at) {
        const step_info* step = &STEPS[route->first_step + at];
        chosen_call chosen;
        if (!choose_call(step, graph->sizes, &chosen)) return CUDA_ERROR_INVALID_VALUE;
        for (int n = 0; n < step->node_count; ++n, ++node) {
            const int launch = nth_launch(chosen.call, n), first = node == graph->nodes;
            launch_values values;
            CUDA_KERNEL_NODE_PARAMS described;
            describe_node(context, &chosen, launch >= 0 ? launch : nth_launch(chosen.call, 0), &values, &described);
            result = cuGraphAddKernelNode(&node->handle, made, first ? NULL : &node[-1].handle, !first, &described);
            if (result) return result;
            node->enabled = 1;
        }
    }
    result = cuGraphInstantiateWithFlags(&executable, made, 0);
    if (result) return result;
    graph->executable = executable;
    graph->fits = 1;
    result = fit_graph(context, route, graph, graph->sizes);
    return result ? result : cuGraphUpload(executable, NULL);
}

static gputune_status require_current(const gputune_model* model, gputune_error* error) {
    CUcontext cuda = NULL;
    const gputune_status status = checked(cuCtxGetCurrent(&cuda), error, "find", "the current CUDA context");
    if (status || cuda == model->cuda) return status;
    return fail(error, GPUTUNE_BAD_ARGUMENT, "the CUDA context in which the model was opened is not current");
}

static gputune_status allocate_and_build(gputune_context* context, gputune_error* error) {
    CUdeviceptr* pools = context->pools;
    pools[KEPT] = context->model->pools[KEPT];
    gputune_status status = allocate(pools, ARENA, "the activations", error);
    if (!status) status = allocate(pools, ZEROED, "the counters", error);
    for (int i = 0; !status && i < PORT_COUNT; ++i) status = allocate(pools, PORTS + i, PORT_LIST[i].name, error);
    if (!status && CHECK_COUNT > 0) {
        void* faults;
        status = checked(cuMemAllocHost(&faults, CHECK_COUNT * FAULT_BYTES), error, "allocate", "pinned memory");
        if (!status) context->faults = faults;
    }
    if (!status && POOL_BYTES[ZEROED])
        status = checked(cuMemsetD8Async(pools[ZEROED], 0, POOL_BYTES[ZEROED], NULL), error, "clear", "the counters");
    for (int i = 0; !status && i < ROUTE_COUNT; ++i) {
        route_graph* graph = &context->graphs[i];
        if (!ROUTES[i].node_count) continue;
        graph->nodes = (graph_node*)calloc((size_t)ROUTES[i].node_count, sizeof *graph->nodes);
        status = graph->nodes ? checked(build_graph(context, &ROUTES[i], graph), error, "build", "a CUDA graph")
                              : no_host_memory(error, "a CUDA graph");
    }
    /* Requests may come on a stream that does not wait for this one. */
    const CUresult waited = cuStreamSynchronize(NULL);
    return status ? status : checked(waited, error, "prepare", "the context");
}

gputune_status gputune_context_create(const gputune_model* model, gputune_context** context, gputune_error* error) {
    if (context) *context = NULL;
    if (!model || !context) return fail(error, GPUTUNE_BAD_ARGUMENT, "the model or the place for the context is NULL");
    gputune_status status = require_current(model, error);
    if (status) return status;
    gputune_context* made = (gputune_context*)calloc(1, sizeof *made);
    if (!made) return no_host_memory(error, "the context");
    made->model = model;
    status = allocate_and_build(made, error);
    if (status) gputune_context_destroy(made);
    else *context = made;
    return status;
}

CUdeviceptr gputune_context_buffer(const gputune_context* context, const gputune_port* port) {
    const int number = port_number(port);
    return context && number >= 0 ? context->pools[PORTS + number] : 0;
}

gputune_status gputune_context_run(gputune_context* context, const long long* sizes, int count, CUstream stream,
                                 gputune_error* error) {
    int route = 0;
    if (!context) return fail(error, GPUTUNE_BAD_ARGUMENT, "the context is NULL");
    gputune_status status = choose_route(sizes, count, &route, error);
    if (!status) status = require_current(context->model, error);
    if (status || !ROUTES[route].node_count) return status;
    route_graph* graph = &context->graphs[route];
    int fits = graph->fits;
    for (int i = 0; i < count; ++i) fits = fits && sizes[i] == graph->sizes[i];
    if (!fits) status = checked(fit_graph(context, &ROUTES[route], graph, sizes), error, "update", "the CUDA graph");
    return status ? status : checked(cuGraphLaunch(graph->executable, stream), error, "launch", "the CUDA graph");
}

gputune_status gputune_context_wait(gputune_context* context, CUstream stream, gputune_error* error) {
    if (!context) return fail(error, GPUTUNE_BAD_ARGUMENT, "the context is NULL");
    gputune_status status = require_current(context->model, error);
    if (status) return status;
    const CUdeviceptr zeroed = context->pools[ZEROED];
    CUresult result = CUDA_SUCCESS;
    if (CHECK_COUNT > 0) result = cuMemcpyDtoHAsync(context->faults, zeroed, CHECK_COUNT * FAULT_BYTES, stream);
    if (!result) result = cuStreamSynchronize(stream);
    for (int i = 0; !result && i < CHECK_COUNT; ++i) {
        if (!((const int32_t*)context->faults)[i * (FAULT_BYTES / 4)]) continue;
        result = cuMemsetD8Async(zeroed, 0, POOL_BYTES[ZEROED], stream);
        if (!result) result = cuStreamSynchronize(stream);
        if (!result) return fail(error, GPUTUNE_BAD_DATA, "%s", CHECKS[i]);
    }
    return checked(result, error, "run", "the model");
}

void gputune_context_destroy(gputune_context* context) {
    CUcontext popped;
    if (!context) return;
    const CUresult pushed = cuCtxPushCurrent(context->model->cuda);
    for (route_graph* graph = context->graphs; graph < context->graphs + ROUTE_COUNT; ++graph) {
        if (graph->executable) cuGraphExecDestroy(graph->executable);
        if (graph->graph) cuGraphDestroy(graph->graph);
        free(graph->nodes);
    }
    for (int pool = ARENA; pool < POOL_COUNT; ++pool)
        if (context->pools[pool]) cuMemFree(context->pools[pool]);
    if (context->faults) cuMemFreeHost(context->faults);
    if (pushed == CUDA_SUCCESS) cuCtxPopCurrent(&popped);
    free(context);
}
