/* Opening and closing the model. */
enum { CHUNK_BYTES = 4 << 20 }; /* of the weights, on their way from the file to the GPU */

struct prefix_model {
    CUcontext cuda;
    prefix_library* library; /* with only the model's kernels loaded */
    CUdeviceptr pools[POOL_COUNT];
};

/* An empty pool gets a byte, as the driver refuses 0, and a kernel may be handed an empty array. */
static prefix_status allocate(CUdeviceptr* pools, int pool, const char* what, prefix_error* error) {
    CUdeviceptr start;
    const CUresult result = cuMemAlloc(&start, POOL_BYTES[pool] ? POOL_BYTES[pool] : 1);
    const prefix_status status = checked(result, error, "allocate", what);
    if (!status) pools[pool] = start;
    if (status == PREFIX_OUT_OF_MEMORY && error)
        snprintf(error->message, sizeof error->message, "too little memory on the GPU for %.400s: %zu bytes", what,
                 POOL_BYTES[pool]);
    return status;
}

static void locate(const call_info* call, const CUdeviceptr* pools, CUdeviceptr* buffers) {
    for (int i = 0; i < KERNELS[call->kernel].buffer_count; ++i)
        buffers[i] = pools[PLACES[call->first_place + i].pool] + PLACES[call->first_place + i].offset;
}

/* A cubin runs on its own major version, from its minor version on. */
static prefix_status check_gpu(prefix_error* error) {
    CUdevice device = 0;
    int major = 0, minor = 0, shared_bytes = 0;
    CUresult result = cuCtxGetDevice(&device);
    if (!result) result = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (!result) result = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    if (!result)
        result = cuDeviceGetAttribute(&shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    if (result || MODEL_KERNEL_COUNT == 0) return checked(result, error, "describe", "the GPU");
    if (major != CAPABILITY / 10 || minor < CAPABILITY % 10)
        return fail(error, PREFIX_WRONG_GPU, "the model was exported for sm_%d, and this GPU is sm_%d%d", CAPABILITY,
                    major, minor);
    if (shared_bytes < MOST_SHARED_BYTES)
        return fail(error, PREFIX_WRONG_GPU, "the model needs %d bytes of shared memory, and this GPU allows %d",
                    MOST_SHARED_BYTES, shared_bytes);
    return PREFIX_OK;
}

static prefix_status bad_file(prefix_error* error, const char* folder, const char* name, const char* ending,
                              int opens) {
    return fail(error, PREFIX_DAMAGED_FOLDER, "%s%s %s, in %s", name, ending,
                opens ? "does not match its checksum: it is damaged, or from another export" : "cannot be opened",
                folder);
}

static prefix_status load_cubin(const char* folder, int kernel, prefix_library* library, prefix_error* error) {
    unsigned char* image;
    const char* name = KERNELS[kernel].name;
    const CUresult read = read_cubin(folder, &KERNELS[kernel], &image);
    prefix_status status;
    if (read == CUDA_SUCCESS) status = checked(load_kernel(image, kernel, library), error, "load", name);
    else if (read == CUDA_ERROR_OUT_OF_MEMORY) status = no_host_memory(error, name);
    else status = bad_file(error, folder, name, ".cubin", read != CUDA_ERROR_FILE_NOT_FOUND);
    free(image);
    if (status) return status;
    char gpu[NAME_BYTES] = "";
    const CUresult result = check_kernel(library, kernel, gpu);
    if (result == CUDA_ERROR_ASSERT) return fail(error, PREFIX_FAILED_CHECK, FAILED_CHECK, name, gpu);
    return checked(result, error, "check", name);
}

/* The checksum is known only at the end, but no kernel has read the weights by then. */
static prefix_status upload_weights(const char* folder, const CUdeviceptr* pools, prefix_error* error) {
    FILE* file = open_file(folder, WEIGHTS_FILE, "");
    if (!file) return bad_file(error, folder, WEIGHTS_FILE, "", 0);
    unsigned char* chunk = (unsigned char*)malloc(CHUNK_BYTES);
    prefix_status status = chunk ? PREFIX_OK : no_host_memory(error, "reading the weights");
    uint32_t crc = 0;
    for (const part_info* part = PARTS; !status && part < PARTS + PART_COUNT; ++part)
        for (size_t done = 0; !status && done < part->bytes; done += CHUNK_BYTES) {
            const size_t bytes = part->bytes - done < (size_t)CHUNK_BYTES ? part->bytes - done : (size_t)CHUNK_BYTES;
            const CUdeviceptr to = pools[part->place.pool] + part->place.offset + done;
            if (fread(chunk, 1, bytes, file) != bytes) {
                status = bad_file(error, folder, WEIGHTS_FILE, "", 1);
                break;
            }
            crc = checksum(crc, chunk, bytes);
            if (part->place.pool != NOWHERE) status = checked(cuMemcpyHtoD(to, chunk, bytes), error, "copy", "weights");
        }
    if (!status && (crc != WEIGHTS_CRC || fgetc(file) != EOF)) status = bad_file(error, folder, WEIGHTS_FILE, "", 1);
    free(chunk);
    fclose(file);
    return status;
}

static prefix_status load_files(const char* folder, prefix_model* model, prefix_error* error) {
    model->library = (prefix_library*)calloc(1, sizeof *model->library);
    prefix_status status = model->library ? PREFIX_OK : no_host_memory(error, "the model");
    for (int i = 0; !status && i < MODEL_KERNEL_COUNT; ++i)
        status = load_cubin(folder, MODEL_KERNELS[i], model->library, error);
    if (!status) status = allocate(model->pools, KEPT, "the weights", error);
    if (!status) status = allocate(model->pools, FREED, "the weights that are to be repacked", error);
    if (!status) status = upload_weights(folder, model->pools, error);
    for (int i = 0; !status && i < SETUP_COUNT; ++i) {
        CUdeviceptr buffers[MOST_BUFFERS];
        locate(&SETUP[i], model->pools, buffers);
        status = checked(prefix_repack(model->library, SETUP[i].kernel, buffers, NULL), error, "repack the weights of",
                         KERNELS[SETUP[i].kernel].name);
    }
    /* After an error too: queued work may use what is about to be freed. */
    const CUresult waited = cuStreamSynchronize(NULL);
    if (model->pools[FREED]) cuMemFree(model->pools[FREED]);
    model->pools[FREED] = 0;
    return status ? status : checked(waited, error, "prepare", "the weights");
}

prefix_status prefix_model_open(const char* folder, prefix_model** model, prefix_error* error) {
    CUcontext cuda = NULL;
    if (model) *model = NULL;
    if (!folder || !model) return fail(error, PREFIX_BAD_ARGUMENT, "the folder or the place for the model is NULL");
    prefix_status status = checked(cuCtxGetCurrent(&cuda), error, "find", "the current CUDA context");
    if (!status && !cuda) status = fail(error, PREFIX_BAD_ARGUMENT, "this thread has no current CUDA context");
    if (!status) status = check_gpu(error);
    if (status) return status;
    prefix_model* made = (prefix_model*)calloc(1, sizeof *made);
    if (!made) return no_host_memory(error, "the model");
    made->cuda = cuda;
    status = load_files(folder, made, error);
    if (status) prefix_model_close(made);
    else *model = made;
    return status;
}

void prefix_model_close(prefix_model* model) {
    CUcontext popped;
    if (!model) return;
    const CUresult pushed = cuCtxPushCurrent(model->cuda);
    if (model->pools[KEPT]) cuMemFree(model->pools[KEPT]);
    prefix_unload(model->library);
    if (pushed == CUDA_SUCCESS) cuCtxPopCurrent(&popped);
    free(model);
}
