// Runs one kernel of the export:  example EXPORT_FOLDER KERNEL_OR_LAYER DATA_FOLDER [SIZE...]
// Each input is read from DATA_FOLDER/<buffer>.bin as raw bytes, and each output is written there likewise.
// A layer with ranges needs its sizes. Its buffers have room for the highest, and the data lies at their start.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "gputune.h"

static void require(bool ok, const std::string& what) {
    if (ok) return;
    std::fprintf(stderr, "%s\n", what.c_str());
    std::exit(1);
}

static void check(CUresult result, const std::string& step) {
    require(result == CUDA_SUCCESS, step + " failed with CUresult " + std::to_string(result));
}

int main(int argc, char** argv) {
    require(argc >= 4, "usage: example EXPORT_FOLDER KERNEL_OR_LAYER DATA_FOLDER [SIZE...]");
    std::vector<long long> sizes;
    for (int i = 4; i < argc; ++i) {
        char* end;
        sizes.push_back(std::strtoll(argv[i], &end, 10));
        require(!*end, std::string(argv[i]) + " is not a size");
    }
    const int kernel = gputune_find_sized(argv[2], sizes.data(), argc - 4);
    require(kernel >= 0, std::string("the export has no single kernel for ") + argv[2] +
                             (sizes.empty() ? ", or it needs sizes" : " at these sizes"));

    // A service has these already. The primary context is the one that the CUDA runtime uses.
    CUdevice device;
    CUcontext context;
    CUstream stream;
    check(cuInit(0), "cuInit");
    check(cuDeviceGet(&device, 0), "cuDeviceGet");
    check(cuDevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
    check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
    check(cuStreamCreate(&stream, CU_STREAM_DEFAULT), "cuStreamCreate");

    // At start-up: load, allocate, and repack the weights.
    gputune_library* library;
    check(gputune_load(argv[1], &library), "loading");
    int count;
    const gputune_buffer* buffers = gputune_buffers(kernel, &count);
    const auto path = [&](int i) { return std::string(argv[3]) + "/" + buffers[i].name + ".bin"; };
    std::vector<CUdeviceptr> pointers(count);
    for (int i = 0; i < count; ++i) {
        check(cuMemAlloc(&pointers[i], buffers[i].bytes), "cuMemAlloc");
        if (buffers[i].role != GPUTUNE_INPUT && buffers[i].role != GPUTUNE_INOUT && buffers[i].role != GPUTUNE_CONSTANT) continue;
        std::vector<char> data(buffers[i].bytes);
        std::ifstream file(path(i), std::ios::binary);
        require(file.read(data.data(), data.size()) || (!sizes.empty() && file.gcount()), "cannot read " + path(i));
        check(cuMemcpyHtoD(pointers[i], data.data(), data.size()), "cuMemcpyHtoD");
    }
    check(gputune_repack(library, kernel, pointers.data(), stream), "repacking");

    // For each request. With fixed sizes, gputune_find and gputune_launch will do.
    check(gputune_launch_sized(library, kernel, pointers.data(), sizes.data(), argc - 4, stream), "launching");
    check(cuStreamSynchronize(stream), "cuStreamSynchronize");

    for (int i = 0; i < count; ++i) {
        if (buffers[i].role == GPUTUNE_OUTPUT || buffers[i].role == GPUTUNE_INOUT) {
            std::vector<char> data(buffers[i].bytes);
            check(cuMemcpyDtoH(data.data(), pointers[i], data.size()), "cuMemcpyDtoH");
            require(bool(std::ofstream(path(i), std::ios::binary).write(data.data(), data.size())),
                    "cannot write " + path(i));
        }
        check(cuMemFree(pointers[i]), "cuMemFree");
    }
    check(gputune_unload(library), "unloading");
}
