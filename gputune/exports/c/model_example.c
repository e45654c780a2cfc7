/* Runs the export's model on raw input files, prints the top 5 of its first output, and times it. */
#include "model_example.h"

enum { MOST_ROWS = 8, TOP = 5 };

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

static size_t bytes_of(const prefix_port* port) {
    size_t bytes = 0;
    check(prefix_model_shape(port, sizes, size_count, NULL, &bytes, &error));
    return bytes;
}

/* Into `data`. A file that is too long for the input's buffer counts as one byte too long. */
static size_t read_input(int i) {
    FILE* file = fopen(words[i], "rb");
    require(file != NULL, "cannot open %s", words[i]);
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
    const prefix_size* range = &ranges[missing];
    sizes[missing] = range->lowest;
    for (int i = 0; i < input_count; ++i) {
        const size_t bytes = read_input(i);
        while (bytes_of(&inputs[i]) < bytes && sizes[missing] < range->highest) ++sizes[missing];
        require(bytes_of(&inputs[i]) == bytes, "the length of %s fits no %s in its range %lld..%lld", words[i],
                range->name, range->lowest, range->highest);
    }
}

/* Along the last axis, for the last few rows: those of a batch, or a language model's next token. */
static void print_top(const prefix_port* port, size_t count, size_t width) {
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

/* Moves the real part of a padded output to the start of `data`. Gives its bytes, and corrects `shape`. */
static size_t trim(const prefix_port* port, long long* shape) {
    const int counted = port->counted_axis;
    const size_t padded = (size_t)shape[counted], real = (size_t)prefix_context_length(context, port);
    size_t outer = 1, inner = port->element_bytes;
    for (int axis = 0; axis < counted; ++axis) outer *= (size_t)shape[axis];
    for (int axis = counted + 1; axis < port->rank; ++axis) inner *= (size_t)shape[axis];
    for (size_t i = 1; i < outer; ++i) memmove(data + i * real * inner, data + i * padded * inner, real * inner);
    shape[counted] = (long long)real;
    return outer * real * inner;
}

static void report_output(int i, const char* folder) {
    const prefix_port* port = &outputs[i];
    long long shape[MOST_AXES];
    size_t bytes = 0;
    check(prefix_model_shape(port, sizes, size_count, shape, &bytes, &error));
    if (bytes) check_driver(cuMemcpyDtoH(data, prefix_context_buffer(context, port), bytes), "cuMemcpyDtoH");
    if (port->counted_axis >= 0) bytes = trim(port, shape);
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
        check(prefix_context_run(context, sizes, size_count, stream, &error));
    }
    check_driver(cuEventRecord(end, stream), "cuEventRecord");
    check(prefix_context_wait(context, stream, &error));
    check_driver(cuEventElapsedTime(&milliseconds, start, end), "cuEventElapsedTime");
    printf("%.4f ms a run, the mean of %lld\n", milliseconds / (double)runs, runs);
}

int main(int argc, char** argv) {
    prepare(argc);
    const char* out = NULL;
    long long runs = 100;
    int path_count = 0;
    for (int i = 0; i < size_count; ++i) sizes[i] = -1; /* until it is known */
    for (int i = 2; i < argc; ++i) {
        if (!strcmp(argv[i], "--out") && i + 1 < argc) out = argv[++i];
        else if (!strcmp(argv[i], "--runs") && i + 1 < argc) runs = number(argv[++i]);
        else if (!take_size(argv[i])) words[path_count++] = argv[i];
    }
    if (argc < 2 || path_count != input_count) usage();
    infer_size();
    open_model(argv[1]);

    /* For each request. */
    for (int i = 0; i < input_count; ++i) {
        const size_t bytes = bytes_of(&inputs[i]);
        require(read_input(i) == bytes, "%s should have %zu bytes, for the input %s", words[i], bytes, inputs[i].name);
        const CUdeviceptr buffer = prefix_context_buffer(context, &inputs[i]);
        if (bytes) check_driver(cuMemcpyHtoDAsync(buffer, data, bytes, stream), "cuMemcpyHtoDAsync");
        check_driver(cuStreamSynchronize(stream), "cuStreamSynchronize"); /* the next input reuses `data` */
    }
    check(prefix_context_run(context, sizes, size_count, stream, &error));
    check(prefix_context_wait(context, stream, &error));
    for (int i = 0; i < output_count; ++i) report_output(i, out);

    if (runs) time_runs(runs);
    release();
    return 0;
}
