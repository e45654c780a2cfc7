/* Contexts. Each route is a CUDA graph, a chain of kernel nodes, which is updated in place for new sizes or buffers. */
typedef struct {
    CUgraphNode handle;
    int enabled;
} graph_node;

typedef struct {
    CUgraph graph; /* kept, as its nodes are the handles for updates */
    CUgraphExec executable;
    graph_node* nodes;
    long long sizes[MODEL_SIZE_COUNT + 1];
    CUdeviceptr pools[POOL_COUNT];
    int fits; /* its nodes are those for `sizes` and `pools`; not so after an update that failed */
} route_graph;

/* What a wait copies to the host. */
typedef struct {
    int64_t lengths[LENGTH_COUNT + 1];
    int32_t faults[CHECK_COUNT + 1][FAULT_BYTES / 4]; /* the start of the zeroed pool */
} run_report;

struct prefix_context {
    const prefix_model* model;
    CUdeviceptr own[POOL_COUNT];   /* what it has allocated */
    CUdeviceptr pools[POOL_COUNT]; /* the same, with the weights and the caller's buffers */
    size_t room[POOL_COUNT];       /* the bytes of each port's */
    run_report* report; /* pinned */
    route_graph graphs[ROUTE_COUNT];
    long long batch, tokens; /* that its cache holds once its runs have finished */
    long long sound_tokens;  /* the first of those, which no run has written since the last wait */
};

/* A step at some sizes. */
typedef struct {
    const call_info* call;
    long long sizes[MOST_VALUES]; /* the kernel's */
} chosen_call;

static int choose_call(const step_info* step, const long long* sizes, chosen_call* chosen) {
    for (int i = 0; i < step->call_count; ++i) {
        chosen->call = &CALLS[step->first_call + i];
        memset(chosen->sizes, 0, sizeof chosen->sizes);
        if (serves(chosen->call->kernel, chosen->sizes, evaluate(chosen->call->sizes, sizes, chosen->sizes))) return 1;
    }
    return 0;
}

/* The call's n-th launch, or -1. Counters lie in the zeroed pool, and need no launch that clears them. */
static int nth_launch(const call_info* call, int n) {
    const kernel_info* kernel = &KERNELS[call->kernel];
    for (int i = kernel->first_launch; i < kernel->first_launch + kernel->launch_count; ++i)
        if (!LAUNCHES[i].clears && (call->repacks || !LAUNCHES[i].once) && n-- == 0) return i;
    return -1;
}

/* `node` points into `values`. */
static void describe_node(const prefix_context* context, const chosen_call* chosen, int launch, launch_values* values,
                          CUDA_KERNEL_NODE_PARAMS* node) {
    CUdeviceptr buffers[MOST_BUFFERS];
    locate(chosen->call, context->pools, buffers);
    describe(&KERNELS[chosen->call->kernel], launch, buffers, chosen->sizes, values);
    memset(node, 0, sizeof *node);
    node->func = context->model->library->functions[launch];
    node->gridDimX = values->grid[0];
    node->gridDimY = values->grid[1];
    node->gridDimZ = values->grid[2];
    node->blockDimX = LAUNCHES[launch].block[0];
    node->blockDimY = LAUNCHES[launch].block[1];
    node->blockDimZ = LAUNCHES[launch].block[2];
    node->sharedMemBytes = LAUNCHES[launch].shared_bytes;
    node->kernelParams = values->args;
}

static int has_moved(const call_info* call, const CUdeviceptr* before, const CUdeviceptr* now) {
    const place_info* places = &PLACES[call->first_place];
    for (int i = 0; i < KERNELS[call->kernel].buffer_count; ++i)
        if (before[places[i].pool] != now[places[i].pool]) return 1;
    return 0;
}

/* Touches only the nodes that differ. Runs that are already queued keep the old ones. */
static CUresult fit_graph(const prefix_context* context, const route_info* route, route_graph* graph,
                          const long long* sizes) {
    graph_node* node = graph->nodes;
    const int known = graph->fits;
    graph->fits = 0;
    for (int at = 0; at < route->step_count; ++at) {
        const step_info* step = &STEPS[route->first_step + at];
        chosen_call now, before;
        if (!choose_call(step, sizes, &now)) return CUDA_ERROR_INVALID_VALUE;
        const int same = known && choose_call(step, graph->sizes, &before) && now.call == before.call &&
                         memcmp(now.sizes, before.sizes, sizeof now.sizes) == 0 &&
                         !has_moved(now.call, graph->pools, context->pools);
        for (int n = 0; n < step->node_count; ++n, ++node) {
            const int launch = nth_launch(now.call, n), wanted = launch >= 0;
            CUresult result = CUDA_SUCCESS;
            if (wanted && !same) {
                launch_values values;
                CUDA_KERNEL_NODE_PARAMS described;
                describe_node(context, &now, launch, &values, &described);
                result = cuGraphExecKernelNodeSetParams(graph->executable, node->handle, &described);
            }
            if (!result && node->enabled != wanted)
                result = cuGraphNodeSetEnabled(graph->executable, node->handle, (unsigned)wanted);
            if (result) return result;
            node->enabled = wanted;
        }
    }
    for (int i = 0; i < MODEL_SIZE_COUNT; ++i) graph->sizes[i] = sizes[i];
    memcpy(graph->pools, context->pools, sizeof graph->pools);
    graph->fits = 1;
    return CUDA_SUCCESS;
}

/* For the route's highest sizes, with as long a past as then fits.
 * A node that they do not need starts as a copy of another, and is then disabled. */
static CUresult build_graph(const prefix_context* context, const route_info* route, route_graph* graph) {
    CUgraph made;
    CUgraphExec executable;
    graph_node* node = graph->nodes;
    for (int i = 0; i < MODEL_SIZE_COUNT; ++i) graph->sizes[i] = BOUNDS[route->first_bound + i].highest;
    const cache_use use = cache_use_at(graph->sizes);
    if (use.past + use.added > CACHE_LENGTH) graph->sizes[PAST_SIZE] = CACHE_LENGTH - use.added;
    CUresult result = cuGraphCreate(&made, 0);
    if (result) return result;
    graph->graph = made;
    for (int at = 0; at < route->step_count; ++at) {
        const step_info* step = &STEPS[route->first_step + at];
        chosen_call chosen;
        if (!choose_call(step, graph->sizes, &chosen)) return CUDA_ERROR_INVALID_VALUE;
        for (int n = 0; n < step->node_count; ++n, ++node) {
            const int launch = nth_launch(chosen.call, n), first = node == graph->nodes;
            launch_values values;
            CUDA_KERNEL_NODE_PARAMS described;
            describe_node(context, &chosen, launch >= 0 ? launch : nth_launch(chosen.call, 0), &values, &described);
            result = cuGraphAddKernelNode(&node->handle, made, first ? NULL : &node[-1].handle, !first, &described);
            if (result) return result;
            node->enabled = 1;
        }
    }
    result = cuGraphInstantiateWithFlags(&executable, made, 0);
    if (result) return result;
    graph->executable = executable;
    memcpy(graph->pools, context->pools, sizeof graph->pools);
    graph->fits = 1;
    result = fit_graph(context, route, graph, graph->sizes);
    return result ? result : cuGraphUpload(executable, NULL);
}

static prefix_status require_current(const prefix_model* model, prefix_error* error) {
    CUcontext cuda = NULL;
    const prefix_status status = checked(cuCtxGetCurrent(&cuda), error, "find", "the current CUDA context");
    if (status || cuda == model->cuda) return status;
    return fail(error, PREFIX_BAD_ARGUMENT, "the CUDA context in which the model was opened is not current");
}

/* Whether the caller knows of the port, as it does not of a cache or a length. */
static int is_given(int number) {
    return number >= 0 && number < (number < INPUT_COUNT ? INPUT_COUNT - CACHE_COUNT : PORT_COUNT - LENGTH_COUNT);
}

/* A port with no buffer has no room, so no run uses the address that stands in for it in the graphs. */
static void use_own_buffer(prefix_context* context, int pool) {
    context->pools[pool] = context->own[context->own[pool] ? pool : (int)ARENA];
    context->room[pool] = context->own[pool] ? POOL_BYTES[pool] : 0;
}

static prefix_status allocate_and_build(prefix_context* context, int with_buffers, prefix_error* error) {
    CUdeviceptr* pools = context->own;
    prefix_status status = allocate(pools, ARENA, "the activations", error);
    if (!status) status = allocate(pools, ZEROED, "the counters", error);
    for (int i = 0; !status && i < PORT_COUNT; ++i)
        if (with_buffers || !is_given(i)) status = allocate(pools, PORTS + i, PORT_LIST[i].name, error);
    context->pools[KEPT] = context->model->pools[KEPT];
    for (int pool = ARENA; pool < POOL_COUNT; ++pool) use_own_buffer(context, pool);
    if (!status && CHECK_COUNT + LENGTH_COUNT > 0) {
        void* report;
        status = checked(cuMemAllocHost(&report, sizeof(run_report)), error, "allocate", "pinned memory");
        if (!status) context->report = (run_report*)memset(report, 0, sizeof(run_report));
    }
    if (!status && POOL_BYTES[ZEROED])
        status = checked(cuMemsetD8Async(pools[ZEROED], 0, POOL_BYTES[ZEROED], NULL), error, "clear", "the counters");
    for (int i = INPUT_COUNT - CACHE_COUNT; !status && i < INPUT_COUNT; ++i)
        status = checked(cuMemsetD8Async(pools[PORTS + i], 0, PORT_LIST[i].bytes, NULL), error, "clear", "the cache");
    for (int i = 0; !status && i < ROUTE_COUNT; ++i) {
        route_graph* graph = &context->graphs[i];
        if (!ROUTES[i].node_count) continue;
        graph->nodes = (graph_node*)calloc((size_t)ROUTES[i].node_count, sizeof *graph->nodes);
        status = graph->nodes ? checked(build_graph(context, &ROUTES[i], graph), error, "build", "a CUDA graph")
                              : no_host_memory(error, "a CUDA graph");
    }
    /* Requests may come on a stream that does not wait for this one. */
    const CUresult waited = cuStreamSynchronize(NULL);
    return status ? status : checked(waited, error, "prepare", "the context");
}

static prefix_status create(const prefix_model* model, int with_buffers, prefix_context** context,
                            prefix_error* error) {
    if (context) *context = NULL;
    if (!model || !context) return fail(error, PREFIX_BAD_ARGUMENT, "the model or the place for the context is NULL");
    prefix_status status = require_current(model, error);
    if (status) return status;
    prefix_context* made = (prefix_context*)calloc(1, sizeof *made);
    if (!made) return no_host_memory(error, "the context");
    made->model = model;
    status = allocate_and_build(made, with_buffers, error);
    if (status) prefix_context_destroy(made);
    else *context = made;
    return status;
}

prefix_status prefix_context_create(const prefix_model* model, prefix_context** context, prefix_error* error) {
    return create(model, 1, context, error);
}

prefix_status prefix_context_create_unbound(const prefix_model* model, prefix_context** context, prefix_error* error) {
    return create(model, 0, context, error);
}

CUdeviceptr prefix_context_buffer(const prefix_context* context, const prefix_port* port) {
    const int number = port_number(port);
    const CUdeviceptr buffer = context && number >= 0 ? context->pools[PORTS + number] : 0;
    return buffer && buffer != context->own[ARENA] ? buffer : 0;
}

prefix_status prefix_context_bind(prefix_context* context, const prefix_port* port, CUdeviceptr buffer, size_t bytes,
                                  prefix_error* error) {
    const int number = port_number(port);
    if (!context) return fail(error, PREFIX_BAD_ARGUMENT, "the context is NULL");
    if (!is_given(number)) return fail(error, PREFIX_BAD_ARGUMENT, NOT_A_PORT);
    if (buffer % ALIGNED_BYTES)
        return fail(error, PREFIX_BAD_ARGUMENT, "the buffer for %s is not aligned to %d bytes", port->name,
                    ALIGNED_BYTES);
    use_own_buffer(context, PORTS + number);
    if (buffer) context->pools[PORTS + number] = buffer, context->room[PORTS + number] = bytes;
    return PREFIX_OK;
}

/* Only the bytes that these sizes use count. Inputs may overlap each other. */
static prefix_status check_buffers(const prefix_context* context, int route, const long long* sizes,
                                   prefix_error* error) {
    const CUdeviceptr* starts = context->pools + PORTS;
    size_t bytes[PORT_COUNT + 1] = {0};
    long long lengths[MOST_VALUES];
    for (int i = 0; i < PORT_COUNT; ++i) {
        if (!is_given(i)) continue;
        bytes[i] = port_bytes(route, i, sizes, lengths);
        if (bytes[i] > context->room[PORTS + i])
            return fail(error, PREFIX_BAD_ARGUMENT, "%s needs a buffer of %zu bytes, and is bound to %zu",
                        PORT_LIST[i].name, bytes[i], context->room[PORTS + i]);
        for (int j = 0; i >= INPUT_COUNT && bytes[i] && j < i; ++j)
            if (bytes[j] && starts[i] < starts[j] + bytes[j] && starts[j] < starts[i] + bytes[i])
                return fail(error, PREFIX_BAD_ARGUMENT, "the buffers of %s and %s overlap", PORT_LIST[j].name,
                            PORT_LIST[i].name);
    }
    return PREFIX_OK;
}

prefix_status prefix_context_run(prefix_context* context, const long long* sizes, int count, CUstream stream,
                                 prefix_error* error) {
    int route = 0;
    if (!context) return fail(error, PREFIX_BAD_ARGUMENT, "the context is NULL");
    prefix_status status = choose_route(sizes, count, &route, error);
    if (!status) status = require_current(context->model, error);
    if (!status) status = check_buffers(context, route, sizes, error);
    if (status || !ROUTES[route].node_count) return status;
    const cache_use use = cache_use_at(sizes);
    if (use.past > context->tokens)
        return fail(error, PREFIX_SIZE_OUT_OF_RANGE, "%s is %lld, but the context's cache holds %lld tokens",
                    MODEL_SIZES[PAST_SIZE].name, use.past, context->tokens);
    if (use.past && use.batch != context->batch)
        return fail(error, PREFIX_SIZE_OUT_OF_RANGE,
                    "the cache holds a batch of %lld, which a batch of %lld cannot continue", context->batch,
                    use.batch);
    route_graph* graph = &context->graphs[route];
    int fits = graph->fits && memcmp(graph->pools, context->pools, sizeof graph->pools) == 0;
    for (int i = 0; i < count; ++i) fits = fits && sizes[i] == graph->sizes[i];
    if (!fits) status = checked(fit_graph(context, &ROUTES[route], graph, sizes), error, "update", "the CUDA graph");
    if (!status) status = checked(cuGraphLaunch(graph->executable, stream), error, "launch", "the CUDA graph");
    context->batch = use.batch;
    context->tokens = status ? use.past : use.past + use.added;
    if (use.past < context->sound_tokens) context->sound_tokens = use.past;
    return status;
}

prefix_status prefix_context_wait(prefix_context* context, CUstream stream, prefix_error* error) {
    if (!context) return fail(error, PREFIX_BAD_ARGUMENT, "the context is NULL");
    prefix_status status = require_current(context->model, error);
    if (status) return status;
    const CUdeviceptr zeroed = context->pools[ZEROED];
    const long long tokens = context->tokens;
    CUresult result = CUDA_SUCCESS;
    context->tokens = context->sound_tokens;
    if (CHECK_COUNT > 0) result = cuMemcpyDtoHAsync(context->report->faults, zeroed, CHECK_COUNT * FAULT_BYTES, stream);
    for (int i = 0; !result && i < LENGTH_COUNT; ++i)
        result = cuMemcpyDtoHAsync(&context->report->lengths[i], context->pools[POOL_COUNT - LENGTH_COUNT + i],
                                   sizeof(int64_t), stream);
    if (!result) result = cuStreamSynchronize(stream);
    for (int i = 0; !result && i < CHECK_COUNT; ++i) {
        if (!context->report->faults[i][0]) continue;
        result = cuMemsetD8Async(zeroed, 0, POOL_BYTES[ZEROED], stream);
        if (!result) result = cuStreamSynchronize(stream);
        if (!result) return fail(error, PREFIX_BAD_DATA, "%s", CHECKS[i]);
    }
    if (!result) context->tokens = context->sound_tokens = tokens;
    return checked(result, error, "run", "the model");
}

long long prefix_context_length(const prefix_context* context, const prefix_port* port) {
    const int number = port_number(port);
    return context && number >= 0 && LENGTH_OF[number] >= 0 ? context->report->lengths[LENGTH_OF[number]] : -1;
}

void prefix_context_destroy(prefix_context* context) {
    CUcontext popped;
    if (!context) return;
    const CUresult pushed = cuCtxPushCurrent(context->model->cuda);
    for (route_graph* graph = context->graphs; graph < context->graphs + ROUTE_COUNT; ++graph) {
        if (graph->executable) cuGraphExecDestroy(graph->executable);
        if (graph->graph) cuGraphDestroy(graph->graph);
        free(graph->nodes);
    }
    for (int pool = ARENA; pool < POOL_COUNT; ++pool)
        if (context->own[pool]) cuMemFree(context->own[pool]);
    if (context->report) cuMemFreeHost(context->report);
    if (pushed == CUDA_SUCCESS) cuCtxPopCurrent(&popped);
    free(context);
}
