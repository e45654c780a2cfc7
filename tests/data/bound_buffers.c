/* Over mock_gpu.c:  bound_buffers EXPORT_FOLDER, for the plan of test_export_runtime.py.
 *
 * It queues requests on buffers of its own, on two contexts that hold none, and prints each request's output. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "gputune_model.h"
#include "mock_gpu.h"

enum { REQUESTS = 6, ROOM = 512, OUTPUT_AT = 80 };
static const long long ROWS[REQUESTS] = {2, 4, 2, 4, 6, 0};

static gputune_error error;

static void refused(gputune_status status, const char* cause) {
    assert(status == GPUTUNE_BAD_ARGUMENT && strstr(error.message, cause));
}

int main(int argc, char** argv) {
    const gputune_port *x = gputune_model_inputs(NULL), *y = gputune_model_outputs(NULL), stranger = *x;
    gputune_model* model;
    gputune_context *contexts[2], *whole;
    CUcontext cuda;
    CUstream stream;
    CUdeviceptr memory[REQUESTS];
    cuInit(0), cuDevicePrimaryCtxRetain(&cuda, 0), cuCtxSetCurrent(cuda);
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    assert(argc == 2 && !gputune_model_open(argv[1], &model, NULL));
    const size_t weights = mock_device_bytes();
    for (int i = 0; i < 2; ++i) assert(!gputune_context_create_unbound(model, &contexts[i], NULL));
    const size_t with_two = mock_device_bytes();
    assert(!gputune_context_create(model, &whole, NULL));
    printf("%zu %zu\n", (with_two - weights) / 2, mock_device_bytes() - with_two);
    for (int i = 0; i < REQUESTS; ++i) {
        const long long ids[] = {i, i + 1, i + 2, i + 3, 9, 0};
        assert(!cuMemAlloc(&memory[i], ROOM) && !cuMemcpyHtoD(memory[i], ids, sizeof ids));
    }
    cuStreamSynchronize(NULL);

    const long allocations = mock_allocations();
    assert(!gputune_context_buffer(contexts[0], x));
    refused(gputune_context_run(contexts[0], ROWS, 1, stream, &error), "needs a buffer of 16 bytes, and is bound to 0");
    refused(gputune_context_bind(NULL, x, memory[0], ROOM, &error), "NULL");
    refused(gputune_context_bind(whole, &stranger, memory[0], ROOM, &error), "not one of the model's");
    refused(gputune_context_bind(whole, y, memory[0] + 8, 64, &error), "for y is not aligned to 16 bytes");

    const CUdeviceptr own = gputune_context_buffer(whole, y);
    assert(!gputune_context_bind(whole, y, memory[0], 63, NULL) && gputune_context_buffer(whole, y) == memory[0]);
    refused(gputune_context_run(whole, ROWS, 1, stream, &error), "y needs a buffer of 64 bytes, and is bound to 63");
    assert(!gputune_context_bind(whole, y, memory[0], 64, NULL));
    assert(!gputune_context_bind(whole, x, memory[0] + 48, 16, NULL));
    refused(gputune_context_run(whole, ROWS, 1, stream, &error), "and y overlap");
    assert(!gputune_context_bind(whole, y, 0, 0, NULL) && gputune_context_buffer(whole, y) == own);

    /* The mock runs nothing before a wait, so each run has to keep the buffers that it was queued with. */
    for (int i = 0; i < REQUESTS; ++i) {
        assert(!gputune_context_bind(contexts[i % 2], x, memory[i], ROOM, NULL));
        assert(!gputune_context_bind(contexts[i % 2], y, memory[i] + OUTPUT_AT, ROOM - OUTPUT_AT, NULL));
        assert(!gputune_context_run(contexts[i % 2], &ROWS[i], 1, stream, NULL));
    }
    const long updates = mock_updates();
    assert(!gputune_context_run(contexts[0], &ROWS[4], 1, stream, NULL) && mock_updates() == updates);
    for (int i = 0; i < 2; ++i) assert(!gputune_context_wait(contexts[i], stream, NULL));
    assert(mock_allocations() == allocations);

    for (int i = 0; i < REQUESTS; ++i) {
        float values[64];
        assert(!cuMemcpyDtoH(values, memory[i] + OUTPUT_AT, sizeof values) && !cuMemFree(memory[i]));
        for (int at = 0; at < 8 * ROWS[i]; ++at) printf("%.9g ", values[at]);
        putchar('\n');
    }
    gputune_context_destroy(whole), gputune_context_destroy(contexts[0]), gputune_context_destroy(contexts[1]);
    gputune_model_close(model);
    cuStreamDestroy(stream);
    assert(mock_live() == 0);
    return 0;
}
