/* Over mock_gpu.c:  decoder_steps EXPORT_FOLDER STEP...
 *
 * A step is "wait", or BATCH,NEW,PAST,ID for a run in which all tokens are that one. It prints each step's outcome. */
#include "model_example.h"

int main(int argc, char** argv) {
    prepare(argc);
    open_model(argv[1]);
    for (int at = 2; at < argc; ++at) {
        long long id;
        gputune_status status;
        if (sscanf(argv[at], "%lld,%lld,%lld,%lld", &sizes[0], &sizes[1], &sizes[2], &id) == 4) {
            cuStreamSynchronize(stream);
            for (int i = 0; i < input_count; ++i) {
                for (size_t n = 0; n < inputs[i].bytes / sizeof id; ++n) ((long long*)data)[n] = id;
                cuMemcpyHtoDAsync(gputune_context_buffer(context, &inputs[i]), data, inputs[i].bytes, stream);
            }
            status = gputune_context_run(context, sizes, size_count, stream, &error);
        } else {
            status = gputune_context_wait(context, stream, &error);
        }
        puts(status ? error.message : "ok");
    }
    release();
    return 0;
}
