/* Runs the whole model of this export through the CUDA driver API, 12.0 or later. C99 or C++.
 *
 * A function that can fail returns GPUTUNE_OK or else the cause, which it also describes in `error` unless that is NULL.
 * A failed call leaves nothing allocated.
 *
 * Threads: an open model never changes, so any number of threads may share it, each with a context of its own and with
 * the model's CUDA context current.
 */
#ifndef GPUTUNE_MODEL_H
#define GPUTUNE_MODEL_H

#include "gputune.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gputune_model gputune_model;     /* the kernels and the weights, on one GPU */
typedef struct gputune_context gputune_context; /* the memory and the CUDA graphs for one request at a time */

typedef enum {
    GPUTUNE_OK,
    GPUTUNE_BAD_ARGUMENT,
    GPUTUNE_DAMAGED_FOLDER, /* a file is missing, or is not the one that this code was exported with */
    GPUTUNE_WRONG_GPU,
    GPUTUNE_SIZE_OUT_OF_RANGE,
    GPUTUNE_OUT_OF_MEMORY, /* on the GPU or on the host */
    GPUTUNE_BAD_DATA,      /* such as an index outside its table; the context stays usable */
    GPUTUNE_DRIVER_ERROR,
    GPUTUNE_FAILED_CHECK /* a kernel gives wrong values on this GPU */
} gputune_status;

typedef struct {
    gputune_status status;
    CUresult driver; /* CUDA_SUCCESS unless a call of the driver failed */
    char message[512];
} gputune_error;

/* An input or an output. Its elements lie in C order, with no gaps, at the start of its buffer. */
typedef struct {
    const char* name;  /* in UTF-8 */
    const char* dtype; /* as NumPy spells it */
    int rank;
    size_t element_bytes;
    size_t bytes; /* of its buffer, which is enough for any sizes */
} gputune_port;

/* These four need no open model. */
const gputune_port* gputune_model_inputs(int* count);
const gputune_port* gputune_model_outputs(int* count);
/* The sizes that vary, in the order that `sizes` has them below. With none, pass NULL and 0 there. */
const gputune_size* gputune_model_sizes(int* count);
/* The port's `rank` lengths and its bytes at these sizes. `shape` or `bytes` may be NULL. */
gputune_status gputune_model_shape(const gputune_port* port, const long long* sizes, int count, long long* shape,
                                 size_t* bytes, gputune_error* error);

/* Checks the files in `folder`, and loads them into the calling thread's current CUDA context.
 * A kernel that has not passed on this model of GPU is checked first.
 * Like gputune_context_create, it uses the default stream, and waits for it. */
gputune_status gputune_model_open(const char* folder, gputune_model** model, gputune_error* error);
/* Destroy its contexts first. NULL is allowed. */
void gputune_model_close(gputune_model* model);

/* Allocates all that any request needs. */
gputune_status gputune_context_create(const gputune_model* model, gputune_context** context, gputune_error* error);
/* Where to put an input, or to find an output. It never moves. 0 for a port that is not the model's. */
CUdeviceptr gputune_context_buffer(const gputune_context* context, const gputune_port* port);
/* Queues one run on `stream`, without allocating or waiting. Before moving a context to another stream, wait. */
gputune_status gputune_context_run(gputune_context* context, const long long* sizes, int count, CUstream stream,
                                 gputune_error* error);
/* Waits for `stream`. GPUTUNE_BAD_DATA says that the outputs of some run since the last wait are not to be used. */
gputune_status gputune_context_wait(gputune_context* context, CUstream stream, gputune_error* error);
/* Only once its runs have finished. NULL is allowed. */
void gputune_context_destroy(gputune_context* context);

#ifdef __cplusplus
}
#endif
#endif
