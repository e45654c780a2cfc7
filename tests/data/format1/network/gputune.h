/* Launches the kernels of this export through the CUDA driver API. C99 or C++.
 *
 * Every function that can fail returns a CUresult: CUDA_ERROR_INVALID_VALUE for a bad index or a null or
 * misaligned buffer, CUDA_ERROR_FILE_NOT_FOUND for a missing cubin, CUDA_ERROR_INVALID_IMAGE for one that
 * fails its checksum, or else whatever the driver returned.
 *
 * Threads: a loaded library never changes, so any number of threads may repack and launch at once, each with
 * the library's context current. Launches that may overlap need their own output and scratch buffers.
 * Unload only after the last call has returned and its work on the GPU has finished.
 */
#ifndef GPUTUNE_LAUNCHER_H
#define GPUTUNE_LAUNCHER_H

#include <cuda.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gputune_library gputune_library;

typedef enum {
    GPUTUNE_INPUT,
    GPUTUNE_OUTPUT,
    GPUTUNE_SCRATCH, /* any contents will do */
    GPUTUNE_PACKED   /* filled by gputune_repack, and kept between launches */
} gputune_role;

/* A C-contiguous array. manifest.json has its shape. */
typedef struct {
    const char* name;
    const char* dtype;
    gputune_role role;
    size_t bytes;
    size_t alignment;
} gputune_buffer;

/* Kernels are numbered from 0. These four need no loaded library. */
int gputune_kernel_count(void);
/* By a kernel's name or a layer's, in UTF-8. -1 if there is none, or if several kernels have that layer name. */
int gputune_find(const char* name);
/* NULL for a bad index. */
const char* gputune_kernel_name(int kernel);
/* The kernel's buffers, in the order that gputune_repack and gputune_launch take them. NULL for a bad index. */
const gputune_buffer* gputune_buffers(int kernel, int* count);

/* Loads every cubin of the export in `folder` into the calling thread's current context. */
CUresult gputune_load(const char* folder, gputune_library** library);
/* Fills the packed buffers from the weights; it does nothing for a kernel that has none.
 * Call it before the first launch, and whenever the weights change. Buffers that it does not use may be 0. */
CUresult gputune_repack(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream);
/* Queues the kernel on `stream`, without allocating or waiting, so it can be captured in a graph. */
CUresult gputune_launch(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream);
CUresult gputune_unload(gputune_library* library);

#ifdef __cplusplus
}
#endif
#endif
