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

/* TABLES */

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

static CUresult run_probe(const prefix_library* library, int index, const probe_info* probe) {
    const kernel_info* kernel = &KERNELS[index];
    CUdeviceptr* buffers = (CUdeviceptr*)calloc((size_t)kernel->buffer_count, sizeof *buffers);
    if (!buffers) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; !result && i < kernel->buffer_count; ++i) {
        CUdeviceptr start;
        result = cuMemAlloc(&start, FILLS[probe->first_fill + i].bytes);
        if (!result) result = fill_buffer(buffers[i] = start, &FILLS[probe->first_fill + i]);
    }
    if (!result) result = prefix_repack(library, index, buffers, NULL);
    if (!result)
        result = prefix_launch_sized(library, index, buffers, &PROBE_SIZES[probe->first_size], kernel->size_count, NULL);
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
static CUresult check_kernel(const prefix_library* library, int index, char gpu[NAME_BYTES]) {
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

CUresult prefix_load(const char* folder, prefix_library** library) {
    if (!folder || !library) return CUDA_ERROR_INVALID_VALUE;
    *library = (prefix_library*)calloc(1, sizeof **library);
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
        prefix_unload(*library);
        *library = NULL;
    }
    return result;
}
