/* Launches the kernels of this export through the CUDA driver API. C99 or C++.
 *
 * Every function that can fail returns a CUresult: CUDA_ERROR_INVALID_VALUE for a bad index, a null or
 * misaligned buffer, or sizes that the kernel does not serve; CUDA_ERROR_FILE_NOT_FOUND for a missing cubin;
 * CUDA_ERROR_INVALID_IMAGE for one that fails its checksum; CUDA_ERROR_ASSERT for a kernel that gives wrong values on
 * this GPU; or else whatever the driver returned.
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
    GPUTUNE_PACKED,  /* filled by gputune_repack, and kept between launches */
    GPUTUNE_INOUT,   /* changed in place */
    GPUTUNE_CONSTANT /* an input that each launch first copies to a __constant__ variable, which all streams share */
} gputune_role;

/* A C-contiguous array. manifest.json has its shape.
 * With ranges, `bytes` is for the highest sizes. An input or the output need only hold the sizes of the call. */
typedef struct {
    const char* name;
    const char* dtype; /* as NumPy spells it: "float32" (TF32 layers too), "float16", "bfloat16", "uint8", "bool", ... */
    gputune_role role;
    size_t bytes;
    size_t alignment;
} gputune_buffer;

/* A size that a kernel reads at launch, such as "rows". It serves both ends. */
typedef struct {
    const char* name;
    long long lowest, highest;
} gputune_size;

/* An argument of a user's kernel that is passed by value. */
typedef struct {
    const char* name;
    const char* dtype; /* such as "int32"; "V12" for a struct of 12 bytes */
    size_t bytes;
    const void* tuned; /* the value that it was tuned with; it may be misaligned */
} gputune_scalar;

/* Kernels are numbered from 0. These seven need no loaded library. */
int gputune_kernel_count(void);
/* By a kernel's name or a layer's, in UTF-8. -1 if there is none, if layers of several shapes have that name,
 * or if the layer has a kernel for each piece of a range. */
int gputune_find(const char* name);
/* The layer's kernel for these sizes, in the order of gputune_sizes, which its kernels share. -1 if none serves them. */
int gputune_find_sized(const char* name, const long long* sizes, int count);
/* NULL for a bad index. */
const char* gputune_kernel_name(int kernel);
/* The kernel's buffers, in the order that gputune_repack and gputune_launch take them. NULL for a bad index. */
const gputune_buffer* gputune_buffers(int kernel, int* count);
/* The sizes that the kernel takes. NULL, with a count of 0, if all are fixed or the index is bad. */
const gputune_size* gputune_sizes(int kernel, int* count);
/* Its scalars, likewise. */
const gputune_scalar* gputune_scalars(int kernel, int* count);

/* Loads every cubin of the export in `folder` into the calling thread's current context.
 * A kernel that has not passed on this model of GPU is checked first, on the default stream. One that fails is named on
 * standard error, and nothing stays loaded. */
CUresult gputune_load(const char* folder, gputune_library** library);
/* Fills the packed buffers from the weights; it does nothing for a kernel that has none.
 * Call it before the first launch, and whenever the weights change. Buffers that it does not use may be 0. */
CUresult gputune_repack(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream);
/* Queues the kernel on `stream`, without allocating or waiting, so it can be captured in a graph.
 * It refuses a kernel that takes sizes. Scalars have the values that they were tuned with. */
CUresult gputune_launch(const gputune_library* library, int kernel, const CUdeviceptr* buffers, CUstream stream);
/* The same, with a value for each of gputune_sizes. They are read before it returns. */
CUresult gputune_launch_sized(const gputune_library* library, int kernel, const CUdeviceptr* buffers,
                             const long long* sizes, int count, CUstream stream);
/* As gputune_launch, with a pointer to the value of each of gputune_scalars. NULL keeps the tuned one. */
CUresult gputune_launch_with(const gputune_library* library, int kernel, const CUdeviceptr* buffers,
                            const void* const* scalars, CUstream stream);
CUresult gputune_unload(gputune_library* library);

#ifdef __cplusplus
}
#endif
#endif
