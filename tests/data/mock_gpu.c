/* A CUDA driver for tests that runs each launch on the CPU emulator. tests/c_model.py builds it.
 *
 * It is as lazy as a GPU may be: work waits in its stream until that very stream is waited for, and new memory holds
 * NaNs. What the real driver refuses, it refuses. Undefined behaviour, a faulting kernel, and anything left allocated
 * at the end stop the program with status 70.
 *
 * MOCK_INDEX names a file with, for each cubin, these lines: its path; its library for the CPU, or "-" if it is not
 * expected to run; its number of entries; and each entry's name, number of pointers and number of scalars.
 * MOCK_NAME, MOCK_CAPABILITY and MOCK_SHARED_BYTES describe the GPU.
 * MOCK_FAIL_ALLOCATION=n runs out of memory at the n-th. */
#define _GNU_SOURCE
#include "mock_gpu.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ARGS = 128, MOST_ENTRIES = 16, DEFAULT_SHARED_BYTES = 48 << 10 };

const char* mock_execute(void* entry, void* anchor, const unsigned* grid, const unsigned* block, int shared_bytes,
                         int pointers, int scalars, CUdeviceptr* values, const long long* room);

typedef enum { DEVICE, PINNED, MODULE, GRAPH, EXECUTABLE, STREAM, EVENT } kind;
typedef struct object { struct object* next; kind kind; char* start; size_t bytes; } object;

struct CUfunc_st { char name[256]; int pointers, scalars, shared_limit; CUmodule module; };
struct CUmod_st { char library[4096]; int entry_count; struct CUfunc_st entries[MOST_ENTRIES]; };
typedef struct { CUfunction function; unsigned grid[3], block[3], shared_bytes; CUdeviceptr values[MOST_ARGS]; } launch;
struct CUgraphNode_st { CUgraphNode next; launch launch; };
struct CUgraph_st { CUgraphNode first, last; int count; };
struct CUgraphExec_st { CUgraph graph; int count; struct { CUgraphNode node; launch launch; int enabled; } nodes[]; };

/* A launch, an event, or else a copy, which is a fill if `from` is null. `to` and `from` are checked when it runs. */
typedef struct work {
    struct work* next;
    launch launch;
    CUevent event;
    char *to, *from;
    int value;
    size_t bytes;
    char staged[];
} work;
struct CUstream_st { work *first, *last; };
struct CUevent_st { int done; long launches; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static object* objects;
static struct CUstream_st default_stream;
static long allocations, updates, launches, failing_allocation, failing_update;
static struct CUctx_st { int unused; } primary;
static __thread CUcontext contexts[8];
static __thread int depth;

static void unlock(int* unused) { pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock))) int lock = pthread_mutex_lock(&mutex)
#define ENTER LOCK; if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

static void stop(const char* what, const char* detail) {
    fprintf(stderr, "mock: %s %s\n", what, detail);
    _exit(70);
}

static long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

/* Objects. */
static int runs_out(void) { return ++allocations == failing_allocation; }

static void* create(kind kind, size_t bytes) {
    void* start;
    object* made = malloc(sizeof *made);
    if (posix_memalign(&start, 256, bytes)) stop("no memory", "");
    *made = (object){objects, kind, memset(start, kind == DEVICE || kind == PINNED ? 0xff : 0, bytes), bytes};
    return objects = made, start;
}

/* The bytes from `pointer` to the end of its live object, or -1. */
static long long room(kind kind, const void* pointer) {
    for (object* each = objects; each; each = each->next)
        if (each->kind == kind && (size_t)pointer - (size_t)each->start <= each->bytes)
            return each->start + each->bytes - (const char*)pointer;
    return -1;
}

static object** find(kind kind, const void* start) {
    for (object** link = &objects; *link; link = &(*link)->next)
        if ((*link)->start == start && (*link)->kind == kind) return link;
    return stop("use of a handle or an allocation that is not live", ""), NULL;
}

static CUresult destroy(kind kind, void* start) {
    object **link = find(kind, start), *found = *link;
    *link = found->next;
    return free(start), free(found), CUDA_SUCCESS;
}

long mock_allocations(void) { LOCK; return allocations; }
long mock_updates(void) { LOCK; return updates; }
void mock_fail_allocation(long n) { LOCK; failing_allocation = allocations + n; }
void mock_fail_update(long n) { LOCK; failing_update = updates + n; }

long mock_live(void) {
    LOCK;
    long count = 0;
    for (object* each = objects; each; each = each->next) ++count;
    return count;
}

size_t mock_device_bytes(void) {
    LOCK;
    size_t bytes = 0;
    for (object* each = objects; each; each = each->next) bytes += each->kind == DEVICE ? each->bytes : 0;
    return bytes;
}

/* The exported code is built with these in place of the C library's. */
void* mock_malloc(size_t bytes) { LOCK; return runs_out() ? NULL : malloc(bytes); }
void* mock_calloc(size_t count, size_t bytes) { LOCK; return runs_out() ? NULL : calloc(count, bytes); }

__attribute__((destructor)) static void at_the_end(void) {
    if (objects) stop("something was never freed", "");
    if (default_stream.first) stop("the default stream was never waited for", "");
}

/* The device and its context. */
CUresult cuInit(unsigned flags) { return failing_allocation = setting("MOCK_FAIL_ALLOCATION", 0), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return contexts[depth] = context, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = contexts[depth], CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { REQUIRE(context); return contexts[++depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { REQUIRE(depth); return *context = contexts[depth--], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { ENTER; return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
    return snprintf(name, room, "%s", getenv("MOCK_NAME") ?: "Mock GPU"), CUDA_SUCCESS;
}

static int most_shared_bytes(void) { return setting("MOCK_SHARED_BYTES", 96 << 10); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    const int capability = setting("MOCK_CAPABILITY", 70);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *value = most_shared_bytes();
    else stop("unknown attribute", "");
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
    *name = result == CUDA_ERROR_INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
            : result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                                 : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Modules. */
static int is_file(const unsigned char* image, const char* path) {
    FILE* file = fopen(path, "rb");
    int byte;
    if (!file) stop("cannot open", path);
    while ((byte = getc_unlocked(file)) != EOF && byte == *image++) {}
    return fclose(file), byte == EOF;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER;
    if (runs_out()) return CUDA_ERROR_OUT_OF_MEMORY;
    FILE* index = fopen(getenv("MOCK_INDEX"), "r");
    CUmodule made = create(MODULE, sizeof *made);
    char path[4096];
    while (fscanf(index, " %4095[^\n] %4095[^\n] %d", path, made->library, &made->entry_count) == 3) {
        if (made->entry_count > MOST_ENTRIES) stop("too many entries in", path);
        for (CUfunction each = made->entries; each < made->entries + made->entry_count; ++each) {
            if (fscanf(index, "%255s %d %d", each->name, &each->pointers, &each->scalars) != 3) stop("bad index", path);
            if (each->pointers + each->scalars > MOST_ARGS) stop("too many arguments for", each->name);
            each->shared_limit = DEFAULT_SHARED_BYTES;
            each->module = made;
        }
        if (is_file(image, path)) return fclose(index), *module = made, CUDA_SUCCESS;
    }
    return fclose(index), destroy(MODULE, made), CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) { ENTER; return destroy(MODULE, module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    ENTER;
    find(MODULE, module);
    for (int i = 0; i < module->entry_count; ++i)
        if (!strcmp(module->entries[i].name, name)) return *function = &module->entries[i], CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= most_shared_bytes());
    return function->shared_limit = value, CUDA_SUCCESS;
}

/* Launches. Their arguments are copied at once. */
static CUresult take_launch(const CUDA_KERNEL_NODE_PARAMS* given, launch* taken) {
    REQUIRE(room(MODULE, given->func) > 0 && given->kernelParams && !given->extra && !given->kern && !given->ctx);
    const launch made = {given->func, {given->gridDimX, given->gridDimY, given->gridDimZ},
                         {given->blockDimX, given->blockDimY, given->blockDimZ}, given->sharedMemBytes};
    for (int axis = 0; axis < 3; ++axis)
        REQUIRE(made.grid[axis] && made.grid[axis] <= (axis ? 65535 : 0x7fffffff) && made.block[axis]);
    REQUIRE(made.block[2] <= 64 && 1ull * made.block[0] * made.block[1] * made.block[2] <= 1024);
    REQUIRE(made.shared_bytes <= (unsigned)given->func->shared_limit);
    *taken = made;
    for (int i = 0; i < given->func->pointers + given->func->scalars; ++i)
        memcpy(&taken->values[i], given->kernelParams[i], 8);
    return CUDA_SUCCESS;
}

static void execute(launch* launch) {
    const CUfunction function = launch->function;
    long long rooms[MOST_ARGS];
    char symbol[300];
    if (room(MODULE, function) <= 0) stop("a launch outlived its module", "");
    for (int i = 0; i < function->pointers; ++i)
        if ((rooms[i] = room(DEVICE, (void*)launch->values[i])) < 0) stop("a pointer is not live, in", function->name);
    if (!strcmp(function->module->library, "-")) stop("the plan has no launch at these sizes of", function->name);
    void* library = dlopen(function->module->library, RTLD_NOW);
    if (!library) stop("cannot load", dlerror());
    snprintf(symbol, sizeof symbol, "gputune_call_%s", function->name);
    const char* problem = mock_execute(dlsym(library, symbol), dlsym(library, "gputune_shared"), launch->grid,
                                       launch->block, launch->shared_bytes, function->pointers, function->scalars,
                                       launch->values, rooms);
    if (problem) stop(function->name, problem);
    ++launches;
}

/* Streams. */
static CUstream stream_of(CUstream stream) { return stream ? (find(STREAM, stream), stream) : &default_stream; }

static work* enqueue(CUstream handle, size_t staged_bytes) {
    const CUstream stream = stream_of(handle);
    work* made = calloc(1, sizeof *made + staged_bytes);
    *(stream->first ? &stream->last->next : &stream->first) = made;
    return stream->last = made;
}

static int holds(const char* pointer, size_t bytes) {
    return room(DEVICE, pointer) >= (long long)bytes || room(PINNED, pointer) >= (long long)bytes;
}

static CUresult drain(CUstream handle) {
    const CUstream stream = stream_of(handle);
    for (work* next; (next = stream->first); stream->first = next->next, free(next)) {
        if (next->launch.function) execute(&next->launch);
        else if (next->event) find(EVENT, next->event), *next->event = (struct CUevent_st){1, launches};
        else if (!holds(next->to, next->bytes)) stop("a copy outlived its destination", "");
        else if (!next->from) memset(next->to, next->value, next->bytes);
        else if (next->from == next->staged || holds(next->from, next->bytes))
            memcpy(next->to, next->from, next->bytes);
        else stop("a copy outlived its source", "");
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    ENTER;
    if (flags != CU_STREAM_NON_BLOCKING) stop("only streams that ignore the default one are imitated", "");
    return *stream = create(STREAM, sizeof **stream), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { ENTER; return drain(stream), destroy(STREAM, stream); }
CUresult cuStreamSynchronize(CUstream stream) { ENTER; return drain(stream); }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** args, void** extra) {
    ENTER;
    launch taken;
    REQUIRE(!take_launch(&(CUDA_KERNEL_NODE_PARAMS){function, gx, gy, gz, bx, by, bz, shared, args, extra}, &taken));
    return enqueue(stream, 0)->launch = taken, CUDA_SUCCESS;
}

/* Its clock advances by a millisecond for each launch, so a "time" is a count. */
CUresult cuEventCreate(CUevent* event, unsigned flags) { ENTER; return *event = create(EVENT, sizeof **event), 0; }
CUresult cuEventDestroy(CUevent event) { ENTER; return destroy(EVENT, event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    return enqueue(stream, 0)->event = event, event->done = 0, CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    ENTER;
    if (!start->done || !end->done) return CUDA_ERROR_NOT_READY;
    return *milliseconds = end->launches - start->launches, CUDA_SUCCESS;
}

/* Memory. */
static CUresult allocate(kind kind, void** pointer, size_t bytes) {
    REQUIRE(bytes);
    return runs_out() ? CUDA_ERROR_OUT_OF_MEMORY : (*pointer = create(kind, bytes), CUDA_SUCCESS);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) { ENTER; return allocate(DEVICE, (void**)pointer, bytes); }
CUresult cuMemAllocHost(void** pointer, size_t bytes) { ENTER; return allocate(PINNED, pointer, bytes); }
CUresult cuMemFree(CUdeviceptr pointer) { ENTER; return destroy(DEVICE, (void*)pointer); }
CUresult cuMemFreeHost(void* pointer) { ENTER; return destroy(PINNED, pointer); }

static work* transfer(CUstream stream, void* to, const void* from, size_t bytes, int staged) {
    work* made = enqueue(stream, staged ? bytes : 0);
    made->to = to, made->bytes = bytes;
    made->from = staged ? memcpy(made->staged, from, bytes) : (void*)from;
    return made;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(room(DEVICE, (void*)to) >= (long long)bytes);
    return transfer(stream, (void*)to, from, bytes, room(PINNED, from) < 0), CUDA_SUCCESS;
}

/* From pageable memory, it may return before the data has arrived. */
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
    return cuStreamSynchronize(NULL) ?: cuMemcpyHtoDAsync(to, from, bytes, NULL);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(room(DEVICE, (void*)from) >= (long long)bytes);
    if (room(PINNED, to) < 0) return drain(stream), memcpy(to, (void*)from, bytes), CUDA_SUCCESS;
    return transfer(stream, to, (void*)from, bytes, 0), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
    return cuMemcpyDtoHAsync(to, from, bytes, NULL) ?: cuStreamSynchronize(NULL);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(room(DEVICE, (void*)to) >= (long long)bytes && room(DEVICE, (void*)from) >= (long long)bytes);
    return transfer(stream, (void*)to, (void*)from, bytes, 0), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    ENTER;
    REQUIRE(room(DEVICE, (void*)to) >= (long long)bytes);
    return transfer(stream, (void*)to, NULL, bytes, 0)->value = value, CUDA_SUCCESS;
}

/* Graphs. */
CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    ENTER;
    REQUIRE(!flags);
    return runs_out() ? CUDA_ERROR_OUT_OF_MEMORY : (*graph = create(GRAPH, sizeof **graph), CUDA_SUCCESS);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* given) {
    ENTER;
    launch taken;
    find(GRAPH, graph);
    if (count != !!graph->last || (count && *after != graph->last)) stop("only chains of nodes are imitated", "");
    REQUIRE(!take_launch(given, &taken));
    if (runs_out()) return CUDA_ERROR_OUT_OF_MEMORY;
    *node = calloc(1, sizeof **node);
    (*node)->launch = taken;
    *(graph->last ? &graph->last->next : &graph->first) = *node;
    return graph->last = *node, ++graph->count, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER;
    find(GRAPH, graph);
    for (CUgraphNode node; (node = graph->first); free(node)) graph->first = node->next;
    return destroy(GRAPH, graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    ENTER;
    find(GRAPH, graph);
    REQUIRE(!flags);
    if (runs_out()) return CUDA_ERROR_OUT_OF_MEMORY;
    CUgraphExec made = *executable = create(EXECUTABLE, sizeof *made + graph->count * sizeof made->nodes[0]);
    made->graph = graph;
    for (CUgraphNode node = graph->first; node; node = node->next, ++made->count) {
        made->nodes[made->count].node = node;
        made->nodes[made->count].launch = node->launch;
        made->nodes[made->count].enabled = 1;
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) { ENTER; return destroy(EXECUTABLE, executable); }
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { ENTER; return find(EXECUTABLE, executable), 0; }

/* A node is a handle only while the graph that it was instantiated from lives. */
static int node_to_update(CUgraphExec executable, CUgraphNode node) {
    find(EXECUTABLE, executable), find(GRAPH, executable->graph);
    if (++updates == failing_update) return -1;
    for (int i = 0; i < executable->count; ++i)
        if (executable->nodes[i].node == node) return i;
    return -1;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* given) {
    ENTER;
    const int at = node_to_update(executable, node);
    REQUIRE(at >= 0);
    return take_launch(given, &executable->nodes[at].launch);
}

CUresult cuGraphNodeSetEnabled(CUgraphExec executable, CUgraphNode node, unsigned enabled) {
    ENTER;
    const int at = node_to_update(executable, node);
    REQUIRE(at >= 0);
    return executable->nodes[at].enabled = !!enabled, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER;
    find(EXECUTABLE, executable);
    for (int i = 0; i < executable->count; ++i)
        if (executable->nodes[i].enabled) enqueue(stream, 0)->launch = executable->nodes[i].launch;
    return CUDA_SUCCESS;
}
