/* What the model's examples share: opening it, failing with a message, and reading its floats. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "prefix_model.h"

enum { MOST_AXES = 64 };

static const prefix_port *inputs, *outputs;
static const prefix_size* ranges;
static int input_count, output_count, size_count;

/* Whatever `release` frees. */
static long long* sizes;
static const char** words;  /* of the command line, without the folder and the options */
static unsigned char* data; /* on the host, for one port at a time */
static prefix_model* model;
static prefix_context* context;
static CUstream stream;
static CUevent start, end;

static prefix_error error;

static void release(void) {
    if (stream) cuStreamSynchronize(stream);
    prefix_context_destroy(context);
    prefix_model_close(model);
    if (start) cuEventDestroy(start);
    if (end) cuEventDestroy(end);
    if (stream) cuStreamDestroy(stream);
    free(data);
    free(words);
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

static void check(prefix_status status) { require(!status, "error %d: %s", (int)status, error.message); }

static void check_driver(CUresult result, const char* call) {
    require(!result, "%s failed with CUresult %d", call, (int)result);
}

static long long number(const char* text) {
    char* rest;
    const long long value = strtoll(text, &rest, 10);
    require(*text && !*rest && value >= 0, "%s is not a whole number", text);
    return value;
}

static void prepare(int argc) {
    inputs = prefix_model_inputs(&input_count);
    outputs = prefix_model_outputs(&output_count);
    ranges = prefix_model_sizes(&size_count);
    size_t most_bytes = 0;
    for (int i = 0; i < input_count + output_count; ++i) {
        const size_t bytes = i < input_count ? inputs[i].bytes : outputs[i - input_count].bytes;
        if (bytes > most_bytes) most_bytes = bytes;
    }
    data = (unsigned char*)malloc(most_bytes + 1);
    sizes = (long long*)calloc((size_t)size_count + 1, sizeof *sizes);
    words = (const char**)calloc((size_t)argc, sizeof *words);
    require(data && sizes && words, "too little memory");
}

static void open_model(const char* folder) {
    /* A service has these already. The primary context is the one that the CUDA runtime uses. */
    CUdevice device;
    CUcontext cuda;
    check_driver(cuInit(0), "cuInit");
    check_driver(cuDeviceGet(&device, 0), "cuDeviceGet");
    check_driver(cuDevicePrimaryCtxRetain(&cuda, device), "cuDevicePrimaryCtxRetain");
    check_driver(cuCtxSetCurrent(cuda), "cuCtxSetCurrent");
    check_driver(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");

    /* At start-up: one model, and a context for each thread. */
    check(prefix_model_open(folder, &model, &error));
    check(prefix_context_create(model, &context, &error));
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
