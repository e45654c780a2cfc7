/* The model's tables, its ports, and errors. */
#include <stdarg.h>

#include "prefix_model.h"

/* Each pool is one allocation. KEPT and FREED hold the model's weights, of which only the setup reads the latter.
 * The rest belong to a context, with one pool for each input, each cache, each output, and then each
 * int64 in which a run leaves the real length of outputs. LENGTH_OF has each port's number among those, or -1. */
enum { NOWHERE, KEPT, FREED, ARENA, ZEROED, PORTS };

typedef struct {
    int pool;
    size_t offset;
} place_info;

/* The weights' file is these parts, end to end. */
typedef struct {
    size_t bytes;
    place_info place;
} part_info;

typedef struct {
    int kernel, repacks, first_place;
    int sizes; /* a formula, for evaluate() */
} call_info;

/* The first call whose kernel serves its sizes runs. The step has a node for each launch of its longest call. */
typedef struct {
    int first_call, call_count, node_count;
} step_info;

typedef struct {
    long long lowest, highest;
} bound_info;

/* The steps for the sizes within its bounds. SHAPES has each port's formula. */
typedef struct {
    int first_bound, first_shape, first_step, step_count, node_count;
} route_info;

/* TABLES */

static prefix_status fail(prefix_error* error, prefix_status status, const char* format, ...) {
    if (error) {
        va_list values;
        va_start(values, format);
        vsnprintf(error->message, sizeof error->message, format, values);
        va_end(values);
        error->status = status;
        error->driver = CUDA_SUCCESS;
    }
    return status;
}

/* `doing` and `what` continue the words "failed to". */
static prefix_status checked(CUresult result, prefix_error* error, const char* doing, const char* what) {
    const char* name = NULL;
    if (result == CUDA_SUCCESS) return PREFIX_OK;
    if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
    const prefix_status status = result == CUDA_ERROR_OUT_OF_MEMORY        ? PREFIX_OUT_OF_MEMORY
                                 : result == CUDA_ERROR_NO_BINARY_FOR_GPU ? PREFIX_WRONG_GPU
                                                                          : PREFIX_DRIVER_ERROR;
    fail(error, status, "the driver failed to %s %s: %s", doing, what, name);
    if (error) error->driver = result;
    return status;
}

static prefix_status no_host_memory(prefix_error* error, const char* what) {
    return fail(error, PREFIX_OUT_OF_MEMORY, "too little memory on the host for %s", what);
}

/* The batch and the tokens of one run of a decoder. */
typedef struct {
    long long batch, past, added;
} cache_use;

static cache_use cache_use_at(const long long* sizes) {
    long long values[MOST_VALUES] = {0};
    evaluate(CACHE_USE, sizes, values);
    const cache_use use = {values[0], values[1], values[2]};
    return use;
}

static prefix_status choose_route(const long long* sizes, int count, int* route, prefix_error* error) {
    if (count != MODEL_SIZE_COUNT || (count && !sizes))
        return fail(error, PREFIX_BAD_ARGUMENT, "the model takes %d sizes, not %d", MODEL_SIZE_COUNT,
                    sizes ? count : 0);
    for (int i = 0; i < count; ++i)
        if (sizes[i] < MODEL_SIZES[i].lowest || sizes[i] > MODEL_SIZES[i].highest)
            return fail(error, PREFIX_SIZE_OUT_OF_RANGE, "%s is %lld, outside its range %lld..%lld",
                        MODEL_SIZES[i].name, sizes[i], MODEL_SIZES[i].lowest, MODEL_SIZES[i].highest);
    for (int i = 0; i < count; ++i)
        if (sizes[i] % MULTIPLES[i])
            return fail(error, PREFIX_SIZE_OUT_OF_RANGE, "%s is %lld, but the model takes only multiples of %lld",
                        MODEL_SIZES[i].name, sizes[i], MULTIPLES[i]);
    const cache_use use = cache_use_at(sizes);
    if (use.past + use.added > CACHE_LENGTH)
        return fail(error, PREFIX_SIZE_OUT_OF_RANGE, "%lld past and %lld new tokens do not fit in a cache of %lld",
                    use.past, use.added, CACHE_LENGTH);
    for (*route = 0; *route < ROUTE_COUNT; ++*route) {
        const bound_info* bounds = &BOUNDS[ROUTES[*route].first_bound];
        int held = 0;
        while (held < count && sizes[held] >= bounds[held].lowest && sizes[held] <= bounds[held].highest) ++held;
        if (held == count) return PREFIX_OK;
    }
    return fail(error, PREFIX_SIZE_OUT_OF_RANGE, "the model has no steps for these sizes");
}

/* The port's bytes on that route. `lengths` gets its shape. */
static size_t port_bytes(int route, int number, const long long* sizes, long long* lengths) {
    size_t bytes = PORT_LIST[number].element_bytes;
    const int rank = evaluate(SHAPES[ROUTES[route].first_shape + number], sizes, lengths);
    for (int axis = 0; axis < rank; ++axis) bytes *= (size_t)lengths[axis];
    return bytes;
}

static const char NOT_A_PORT[] = "the port is not one of the model's inputs or outputs";

static int port_number(const prefix_port* port) {
    for (int i = 0; i < PORT_COUNT; ++i)
        if (port == &PORT_LIST[i]) return i;
    return -1;
}

const prefix_port* prefix_model_inputs(int* count) {
    if (count) *count = INPUT_COUNT - CACHE_COUNT;
    return PORT_LIST;
}

const prefix_port* prefix_model_outputs(int* count) {
    if (count) *count = PORT_COUNT - LENGTH_COUNT - INPUT_COUNT;
    return PORT_LIST + INPUT_COUNT;
}

const prefix_size* prefix_model_sizes(int* count) {
    if (count) *count = MODEL_SIZE_COUNT;
    return MODEL_SIZES;
}

long long prefix_model_cache_length(void) { return CACHE_LENGTH; }

prefix_status prefix_model_shape(const prefix_port* port, const long long* sizes, int count, long long* shape,
                                 size_t* bytes, prefix_error* error) {
    long long lengths[MOST_VALUES] = {0};
    int route = 0;
    const int number = port_number(port);
    if (number < 0) return fail(error, PREFIX_BAD_ARGUMENT, NOT_A_PORT);
    const prefix_status status = choose_route(sizes, count, &route, error);
    if (status) return status;
    const size_t needed = port_bytes(route, number, sizes, lengths);
    if (bytes) *bytes = needed;
    for (int axis = 0; shape && axis < port->rank; ++axis) shape[axis] = lengths[axis];
    return PREFIX_OK;
}
