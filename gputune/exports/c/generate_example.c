/* Continues a prompt of token ids with the export's decoder, greedily. It goes by the names that Optimum gives. */
#include <stdint.h>

#include "model_example.h"

enum { IDS, MASK, POSITIONS, KINDS };
static const char* const INPUT_NAMES[KINDS] = {"input_ids", "attention_mask", "position_ids"};

static int kind_of(const prefix_port* port) {
    int kind = 0;
    while (kind < KINDS && strcmp(port->name, INPUT_NAMES[kind])) ++kind;
    require(kind < KINDS && port->rank == 2 && (!strcmp(port->dtype, "int64") || !strcmp(port->dtype, "int32")),
            "this example cannot fill the input %s", port->name);
    return kind;
}

/* For one sequence with no padding. The new tokens are the prompt's from `past` on, or else `token`. */
static void fill(const prefix_port* port, long long past, long long count, long long token) {
    const int kind = kind_of(port);
    const long long length = kind == MASK ? past + count : count;
    size_t bytes = 0;
    check(prefix_model_shape(port, sizes, size_count, NULL, &bytes, &error));
    require(bytes == (size_t)length * port->element_bytes, "the export's %s does not take one row of %lld", port->name,
            length);
    for (long long i = 0; i < length; ++i) {
        long long value = kind == MASK ? 1 : past + i;
        if (kind == IDS) value = token < 0 ? number(words[past + i]) : token;
        if (port->element_bytes == 8) ((int64_t*)data)[i] = value;
        else ((int32_t*)data)[i] = value > INT32_MAX ? INT32_MAX : (int32_t)value;
    }
    check_driver(cuMemcpyHtoDAsync(prefix_context_buffer(context, port), data, bytes, stream), "cuMemcpyHtoDAsync");
    check_driver(cuStreamSynchronize(stream), "cuStreamSynchronize"); /* the next input reuses `data` */
}

/* After the last new token. Only its row of the logits is copied. */
static long long likeliest(void) {
    long long shape[MOST_AXES];
    size_t bytes = 0, best = 0;
    check(prefix_model_shape(outputs, sizes, size_count, shape, &bytes, &error));
    const size_t width = (size_t)shape[outputs->rank - 1], row_bytes = width * outputs->element_bytes;
    const CUdeviceptr row = prefix_context_buffer(context, outputs) + bytes - row_bytes;
    check_driver(cuMemcpyDtoH(data, row, row_bytes), "cuMemcpyDtoH");
    for (size_t i = 1; i < width; ++i)
        if (element(outputs->dtype, i) > element(outputs->dtype, best)) best = i;
    return (long long)best;
}

int main(int argc, char** argv) {
    prepare(argc);
    long long wanted = 20, stop = -1, prompt = 0;
    for (int i = 2; i < argc; ++i) {
        if (!strcmp(argv[i], "--tokens") && i + 1 < argc) wanted = number(argv[++i]);
        else if (!strcmp(argv[i], "--stop") && i + 1 < argc) stop = number(argv[++i]);
        else number(words[prompt++] = argv[i]);
    }
    require(prompt > 0,
            "usage: generate_example EXPORT_FOLDER TOKEN_ID... [--tokens COUNT] [--stop TOKEN_ID]\n"
            "It prints COUNT further ids (default 20), or fewer if one is that of --stop.");
    require(wanted - 1 <= prefix_model_cache_length() - prompt, /* the last one is never fed back */
            "a prompt of %lld tokens and %lld more do not fit in a cache of %lld", prompt, wanted,
            prefix_model_cache_length());
    require(output_count && !strcmp(outputs->name, "logits") && outputs->rank && strstr(outputs->dtype, "float"),
            "the model's first output is not its logits");
    int new_size = -1; /* it stays so if the export takes one token at a time */
    for (int i = 0; i < size_count; ++i) {
        sizes[i] = ranges[i].lowest;
        if (!strcmp(ranges[i].name, "sequence_length")) new_size = i;
    }
    const long long most = new_size < 0 ? 1 : ranges[new_size].highest;
    open_model(argv[1]);

    /* The context keeps the past tokens' keys and values, so each run gets only the new tokens. */
    for (long long past = 0, made = 0, token = -1; made < wanted && (!made || token != stop);) {
        const long long count = made ? 1 : prompt - past < most ? prompt - past : most;
        if (new_size >= 0) sizes[new_size] = count;
        sizes[size_count - 1] = past;
        for (int i = 0; i < input_count; ++i) fill(&inputs[i], past, count, token);
        check(prefix_context_run(context, sizes, size_count, stream, &error));
        check(prefix_context_wait(context, stream, &error));
        past += count;
        if (past < prompt) continue;
        token = likeliest();
        printf(made++ ? " %lld" : "%lld", token);
        fflush(stdout);
    }
    putchar('\n');
    release();
    return 0;
}
