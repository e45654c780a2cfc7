/* Runs the export's model on raw input files, prints the top 5 of its first output, and times it. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gputune_model.h"

enum { MOST_AXES = 64, MOST_ROWS = 8, TOP = 5 };

static const gputune_port *inputs, *outputs;
static const gputune_size* ranges;
static int input_count, output_count, size_count;

/* Whatever `release` frees. */
static long long* sizes; /* -1 until it is known */
static const char** paths;
static unsigned char* data; /* on the host, for one port at a time */
static gputune_model* model;
static gputune_context* context;
static CUstream stream;
static CUevent start, end;

static gputune_error error;

static void release(void) {
    if (stream) cuStreamSynchronize(stream);
    gputune_context_destroy(context);
    gputune_model_close(model);
    if (start) cuEventDestroy(start);
    if (end) cuEventDestroy(end);
    if (stream) cuStreamDestroy(stream);
    free(data);
    free(paths);
    free(sizes);
}

static void require(int ok, const char* format, ...) {
    if (ok) return;
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    release();
    exit(1);
}

static void check(gputune_status status) { require(!status, "error %d: %s", (int)status, error.message); }

static void check_driver(CUresult result, const char* call) {
    require(!result, "%s failed with CUresult %d", call, (int)result);
}

static void usage(void) {
    fprintf(stderr,
            "usage: model_example EXPORT_FOLDER INPUT_FILE... [SIZE=VALUE...] [--out FOLDER] [--runs COUNT]\n"
            "An input file has the raw elements, in C order. One size may be left to the files' lengths.\n"
            "--out writes output0.bin and so on. --runs is how many runs are timed (default 100).\n");
    for (int i = 0; i < input_count; ++i)
        fprintf(stderr, "input %s: %s, up to %zu bytes\n", inputs[i].name, inputs[i].dtype, inputs[i].bytes);
    for (int i = 0; i < size_count; ++i)
        fprintf(stderr, "size %s: %lld..%lld\n", ranges[i].name, ranges[i].lowest, ranges[i].highest);
    require(0, "the folder and %d input file%s are needed", input_count, input_count == 1 ? "" : "s");
}

static long long number(const char* text) {
    char* rest;
    const long long value = strtoll(text, &rest, 10);
    require(*text && !*rest && value >= 0, "%s is not a whole number", text);
    return value;
}

static int take_size(const char* argument) {
    const char* sign = strrchr(argument, '=');
    for (int i = 0; sign && i < size_count; ++i) {
        const size_t length = strlen(ranges[i].name);
        if (length != (size_t)(sign - argument) || memcmp(argument, ranges[i].name, length) != 0) continue;
        sizes[i] = number(sign + 1);
        return 1;
    }
    return 0;
}

static size_t bytes_of(const gputune_port* port) {
    size_t bytes = 0;
    check(gputune_model_shape(port, sizes, size_count, NULL, &bytes, &error));
    return bytes;
}

/* Into `data`. A file that is too long for the input's buffer counts as one byte too long. */
static size_t read_input(int i) {
    FILE* file = fopen(paths[i], "rb");
    require(file != NULL, "cannot open %s", paths[i]);
    const size_t bytes = fread(data, 1, inputs[i].bytes + 1, file);
    fclose(file);
    return bytes;
}

/* The lowest value at which every file fits its input. */
static void infer_size(void) {
    int missing = -1;
    for (int i = 0; i < size_count; ++i) {
        if (sizes[i] >= 0) continue;
        require(missing < 0, "several sizes are unknown; give %s=VALUE", ranges[i].name);
        missing = i;
    }
    if (missing < 0) return;
    const gputune_size* range = &ranges[missing];
    sizes[missing] = range->lowest;
    for (int i = 0; i < input_count; ++i) {
        const size_t bytes = read_input(i);
        while (bytes_of(&inputs[i]) < bytes && sizes[missing] < range->highest) ++sizes[missing];
        require(bytes_of(&inputs[i]) == bytes, "the length of %s fits no %s in its range %lld..%lld", paths[i],
                range->name, range->lowest, range->highest);
    }
}

static float from_bits(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double element(const char* dtype, size_t i) {
    if (!strcmp(dtype, "float32")) return ((const float*)data)[i];
    if (!strcmp(dtype, "float64")) return ((const double*)data)[i];
    const unsigned bits = ((const unsigned short*)data)[i];
    if (!strcmp(dtype, "bfloat16")) return from_bits(bits << 16);
    /* A float16's fields in a float32's places give its value over 2 to the power of 112. */
    const unsigned special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000u : 0;
    return from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | special) * 5192296858534827628530496329220096.0;
}

/* Along the last axis, for the last few rows: those of a batch, or a language model's next token. */
static void print_top(const gputune_port* port, size_t count, size_t width) {
    const char* dtype = port->dtype;
    if (!count || (strcmp(dtype, "float32") && strcmp(dtype, "float64") && strcmp(dtype, "float16") &&
                   strcmp(dtype, "bfloat16")))
        return;
    const size_t rows = count / width;
    for (size_t row = rows > MOST_ROWS ? rows - MOST_ROWS : 0; row < rows; ++row) {
        size_t best[TOP + 1], found = 0;
        for (size_t i = 0; i < width; ++i) {
            size_t at = found;
            for (; at && element(dtype, row * width + i) > element(dtype, row * width + best[at - 1]); --at)
                best[at] = best[at - 1];
            best[at] = i;
            found += found < TOP;
        }
        printf("top of row %zu:", row);
        for (size_t i = 0; i < found; ++i) printf(" %zu (%.5g)", best[i], element(dtype, row * width + best[i]));
        putchar('\n');
    }
}

static void report_output(int i, const char* folder) {
    const gputune_port* port = &outputs[i];
    long long shape[MOST_AXES];
    size_t bytes = 0;
    check(gputune_model_shape(port, sizes, size_count, shape, &bytes, &error));
    if (bytes) check_driver(cuMemcpyDtoH(data, gputune_context_buffer(context, port), bytes), "cuMemcpyDtoH");
    printf("output %d: %s [", i, port->dtype);
    for (int axis = 0; axis < port->rank; ++axis) printf(axis ? ", %lld" : "%lld", shape[axis]);
    printf("] %s\n", port->name);
    if (i == 0) print_top(port, bytes / port->element_bytes, port->rank ? (size_t)shape[port->rank - 1] : 1);
    if (!folder) return;
    char path[4096];
    const int length = snprintf(path, sizeof path, "%s/output%d.bin", folder, i);
    FILE* file = length > 0 && (size_t)length < sizeof path ? fopen(path, "wb") : NULL;
    const int written = file && fwrite(data, 1, bytes, file) == bytes;
    require(file && !fclose(file) && written, "cannot write %s", path);
}

/* With the inputs and outputs on the GPU, after as many runs to warm up. */
static void time_runs(long long runs) {
    float milliseconds = 0;
    check_driver(cuEventCreate(&start, CU_EVENT_DEFAULT), "cuEventCreate");
    check_driver(cuEventCreate(&end, CU_EVENT_DEFAULT), "cuEventCreate");
    for (long long run = -runs; run < runs; ++run) {
        if (run == 0) check_driver(cuEventRecord(start, stream), "cuEventRecord");
        check(gputune_context_run(context, sizes, size_count, stream, &error));
    }
    check_driver(cuEventRecord(end, stream), "cuEventRecord");
    check(gputune_context_wait(context, stream, &error));
    check_driver(cuEventElapsedTime(&milliseconds, start, end), "cuEventElapsedTime");
    printf("%.4f ms a run, the mean of %lld\n", milliseconds / (double)runs, runs);
}

int main(int argc, char** argv) {
    inputs = gputune_model_inputs(&input_count);
    outputs = gputune_model_outputs(&output_count);
    ranges = gputune_model_sizes(&size_count);
    size_t most_bytes = 0;
    for (int i = 0; i < input_count + output_count; ++i) {
        const size_t bytes = i < input_count ? inputs[i].bytes : outputs[i - input_count].bytes;
        if (bytes > most_bytes) most_bytes = bytes;
    }
    data = (unsigned char*)malloc(most_bytes + 1);
    sizes = (long long*)calloc((size_t)size_count + 1, sizeof *sizes);
    paths = (const char**)calloc((size_t)argc, sizeof *paths);
    require(data && sizes && paths, "too little memory");

    const char* out = NULL;
    long long runs = 100;
    int path_count = 0;
    for (int i = 0; i < size_count; ++i) sizes[i] = -1;
    for (int i = 2; i < argc; ++i) {
        if (!strcmp(argv[i], "--out") && i + 1 < argc) out = argv[++i];
        else if (!strcmp(argv[i], "--runs") && i + 1 < argc) runs = number(argv[++i]);
        else if (!take_size(argv[i])) paths[path_count++] = argv[i];
    }
    if (argc < 2 || path_count != input_count) usage();
    infer_size();

    /* A service has these already. The primary context is the one that the CUDA runtime uses. */
    CUdevice device;
    CUcontext cuda;
    check_driver(cuInit(0), "cuInit");
    check_driver(cuDeviceGet(&device, 0), "cuDeviceGet");
    check_driver(cuDevicePrimaryCtxRetain(&cuda, device), "cuDevicePrimaryCtxRetain");
    check_driver(cuCtxSetCurrent(cuda), "cuCtxSetCurrent");
    check_driver(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");

    /* At start-up: one model, and a context for each thread. */
    check(gputune_model_open(argv[1], &model, &error));
    check(gputune_context_create(model, &context, &error));

    /* For each request. */
    for (int i = 0; i < input_count; ++i) {
        const size_t bytes = bytes_of(&inputs[i]);
        require(read_input(i) == bytes, "%s should have %zu bytes, for the input %s", paths[i], bytes, inputs[i].name);
        const CUdeviceptr buffer = gputune_context_buffer(context, &inputs[i]);
        if (bytes) check_driver(cuMemcpyHtoDAsync(buffer, data, bytes, stream), "cuMemcpyHtoDAsync");
        check_driver(cuStreamSynchronize(stream), "cuStreamSynchronize"); /* the next input reuses `data` */
    }
    check(gputune_context_run(context, sizes, size_count, stream, &error));
    check(gputune_context_wait(context, stream, &error));
    for (int i = 0; i < output_count; ++i) report_output(i, out);

    if (runs) time_runs(runs);
    release();
    return 0;
}
