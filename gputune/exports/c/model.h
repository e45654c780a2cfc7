/* Runs the whole model of this export through the CUDA driver API, 12.0 or later. C99 or C++.
 *
 * A function that can fail returns PREFIX_OK or else the cause, which it also describes in `error` unless that is NULL.
 * A failed call leaves nothing allocated.
 *
 * Threads: an open model never changes, so any number of threads may share it, each with a context of its own and with
 * the model's CUDA context current.
 */
#ifndef PREFIX_MODEL_H
#define PREFIX_MODEL_H

#include "prefix.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct prefix_model prefix_model;     /* the kernels and the weights, on one GPU */
typedef struct prefix_context prefix_context; /* the memory and the CUDA graphs for one request at a time */

typedef enum {
    PREFIX_OK,
    PREFIX_BAD_ARGUMENT,
    PREFIX_DAMAGED_FOLDER, /* a file is missing, or is not the one that this code was exported with */
    PREFIX_WRONG_GPU,
    PREFIX_SIZE_OUT_OF_RANGE,
    PREFIX_OUT_OF_MEMORY, /* on the GPU or on the host */
    PREFIX_BAD_DATA,      /* such as an index outside its table; the context stays usable */
    PREFIX_DRIVER_ERROR,
    PREFIX_FAILED_CHECK /* a kernel gives wrong values on this GPU */
} prefix_status;

typedef struct {
    prefix_status status;
    CUresult driver; /* CUDA_SUCCESS unless a call of the driver failed */
    char message[512];
} prefix_error;

/* An input or an output. Its elements lie in C order, with no gaps, at the start of its buffer. */
typedef struct {
    const char* name;  /* in UTF-8 */
    const char* dtype; /* as NumPy spells it */
    int rank;
    size_t element_bytes;
    size_t bytes; /* of its buffer, which is enough for any sizes */
    /* -1, or an output's axis whose length depends on the data. The output is then laid out at its largest shape,
     * and prefix_context_length says how much of that axis is real. */
    int counted_axis;
} prefix_port;

/* These five need no open model. */
const prefix_port* prefix_model_inputs(int* count);
const prefix_port* prefix_model_outputs(int* count);
/* The sizes that vary, in the order that `sizes` has them below. With none, pass NULL and 0 there. */
const prefix_size* prefix_model_sizes(int* count);
/* 0, unless the model is a decoder whose contexts each keep the keys and values of up to this many tokens.
 * Its last size is then the number of past tokens: 0 starts a sequence, and a run adds its new tokens after that many.
 * A run fails unless the context holds those past tokens, for the same batch, and the new ones fit. */
long long prefix_model_cache_length(void);
/* The port's `rank` lengths and its bytes at these sizes. `shape` or `bytes` may be NULL. */
prefix_status prefix_model_shape(const prefix_port* port, const long long* sizes, int count, long long* shape,
                                 size_t* bytes, prefix_error* error);

/* Checks the files in `folder`, and loads them into the calling thread's current CUDA context.
 * A kernel that has not passed on this model of GPU is checked first.
 * Like prefix_context_create, it uses the default stream, and waits for it. */
prefix_status prefix_model_open(const char* folder, prefix_model** model, prefix_error* error);
/* Destroy its contexts first. NULL is allowed. */
void prefix_model_close(prefix_model* model);

/* Allocates all that any request needs. */
prefix_status prefix_context_create(const prefix_model* model, prefix_context** context, prefix_error* error);
/* The same, but with no buffers for the inputs and outputs: bind them all before a run. */
prefix_status prefix_context_create_unbound(const prefix_model* model, prefix_context** context, prefix_error* error);
/* Where to put an input, or to find an output. Only binding moves it. 0 if it has none, or is not the model's port. */
CUdeviceptr prefix_context_buffer(const prefix_context* context, const prefix_port* port);
/* From the next run on, the port is the caller's `bytes` of device memory at `buffer`, a multiple of 16. Queued runs
 * keep what they had. A buffer of 0 goes back to the context's own. Nothing is allocated, and no graph is rebuilt.
 * A run fails if a buffer is too small for its sizes, or if an output overlaps another port. */
prefix_status prefix_context_bind(prefix_context* context, const prefix_port* port, CUdeviceptr buffer, size_t bytes,
                                  prefix_error* error);
/* Queues one run on `stream`, without allocating or waiting. Before moving a context to another stream, wait. */
prefix_status prefix_context_run(prefix_context* context, const long long* sizes, int count, CUstream stream,
                                 prefix_error* error);
/* Waits for `stream`. PREFIX_BAD_DATA says that the outputs of some run since the last wait are not to be used.
 * A cache then loses the tokens of all those runs. */
prefix_status prefix_context_wait(prefix_context* context, CUstream stream, prefix_error* error);
/* The real length of an output's `counted_axis`, in the last run that was waited for. -1 for any other port. */
long long prefix_context_length(const prefix_context* context, const prefix_port* port);
/* Only once its runs have finished. NULL is allowed. */
void prefix_context_destroy(prefix_context* context);

#ifdef __cplusplus
}
#endif
#endif
