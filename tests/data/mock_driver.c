/* A CUDA driver for tests: "device" memory is the heap, and each launch is printed and not run. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static CUdeviceptr allocations[32];
static int allocation_count;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = NULL, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0; }
CUresult cuDeviceGetName(char* name, int room, CUdevice device) { return strcpy(name, "Mock GPU"), CUDA_SUCCESS; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t n, CUstream stream) { return CUDA_ERROR_UNKNOWN; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return *stream = (CUstream)77, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr pointer) { return free((void*)pointer), CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t n) { return memcpy((void*)to, from, n), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t n) { return memcpy(to, (void*)from, n), CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
    printf("alloc %zu\n", bytes);
    allocations[allocation_count++] = *pointer = (CUdeviceptr)calloc(1, bytes);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    puts("load");
    *module = (CUmodule)1;
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return puts("unload"), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return *function = (CUfunction)name, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return printf("limit %s %d\n", (char*)function, value), CUDA_SUCCESS;
}

/* The numbers of buffers, sizes and 4-byte scalars come from the environment, as a driver would read them from the cubin. */
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** args, void** extra) {
    printf("launch %s %u %u %u %u %u %u %u %zu", (char*)function, gx, gy, gz, bx, by, bz, shared, (size_t)stream);
    int buffers = 0, scalars = 0, words = 0;
    sscanf(getenv((char*)function), "%d %d %d", &buffers, &scalars, &words);
    for (int arg = 0; arg < buffers; ++arg)
        for (int i = 0; i < allocation_count; ++i)
            if (allocations[i] == *(CUdeviceptr*)args[arg]) printf(" %d", i);
    for (int arg = buffers; arg < buffers + scalars; ++arg) printf(" =%lld", *(long long*)args[arg]);
    for (int arg = buffers, word; arg < buffers + words; ++arg) printf(" #%x", *(int*)memcpy(&word, args[arg], 4));
    return puts(""), CUDA_SUCCESS;
}

/* A __constant__ variable is known by its name. */
CUresult cuModuleGetGlobal(CUdeviceptr* pointer, size_t* bytes, CUmodule module, const char* name) {
    return *pointer = (CUdeviceptr)name, CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return printf("constant %s %zu %g\n", (char*)to, bytes, *(float*)from), CUDA_SUCCESS;
}
