// Winograd's algorithm in one launch, with nothing between the transforms but shared memory.
// A block takes BLOCK_TILES tiles and BLOCK_FILTERS filters, BLOCK_K channels at a time. Each point of the patch has a
// product of its own, which LANES_T x LANES_F threads share.
#include "ops/conv2d/winograd.cuh"

constexpr int POINTS = PATCH * PATCH, LANES_T = BLOCK_TILES / THREAD_TILES, LANES_F = BLOCK_FILTERS / THREAD_FILTERS;
static_assert(THREADS == POINTS * LANES_T * LANES_F && LANES_T % 2 == 0, "the thread tiles must fill every point");
static_assert(IN_W % X_VEC == 0 && (PAD_LEFT - 1) % X_VEC == 0, "the middle of a patch must be aligned");
static_assert(FILTERS % W_VEC == 0, "a vector must not straddle two channels");

// In shared memory: patches as [point][k][tile], weights as [point][k][filter], and at the end the products.
// The paddings put what a warp touches at once in different banks.
constexpr int PATCH_LINE = BLOCK_TILES + (CHANNELS_LAST ? 4 : 0);
constexpr int PATCH_POINT = BLOCK_K * PATCH_LINE + 16, WEIGHT_POINT = BLOCK_K * BLOCK_FILTERS + 16;
constexpr int PRODUCT_LINE = CHANNELS_LAST ? BLOCK_FILTERS : BLOCK_TILES;
constexpr int PRODUCT_SKEW = CHANNELS_LAST || LANES_F < 4 ? 16 : 8;  // what eight lanes store of one line
DEVICE constexpr int product_line(unsigned line) { return line * PRODUCT_LINE + line / 4 * PRODUCT_SKEW; }
constexpr int PRODUCT_POINT = product_line(CHANNELS_LAST ? BLOCK_TILES : BLOCK_FILTERS);
static_assert(4 * POINTS * (PATCH_POINT + WEIGHT_POINT) <= SHARED_BYTES && 4 * POINTS * PRODUCT_POINT <= SHARED_BYTES,
              "the launch must cover the operands and the products");

struct Corner {
    index_t image, h, w;
    DEVICE Corner(index_t tile) : image(tile) {
        w = pop_digit<TILES_W>(image) * TILE;
        h = pop_digit<TILES_H>(image) * TILE;
    }
};

// One patch for each of the first threads, with neighbours in memory side by side.
struct PatchLoader {
    static constexpr int COUNT = BLOCK_TILES * BLOCK_K;
    static_assert(COUNT <= THREADS, "a thread stages at most one patch");

    int tile = CHANNELS_LAST ? threadIdx.x / BLOCK_K : threadIdx.x % BLOCK_TILES;
    int k = CHANNELS_LAST ? threadIdx.x % BLOCK_K : threadIdx.x / BLOCK_TILES;
    index_t offset;
    unsigned inside = 0;  // a bit for each of the patch's rows, and then for each column
    float staged[PATCH][PATCH];

    DEVICE PatchLoader(index_t first_tile, index_t batch) {
        const Corner corner(first_tile + tile);
        const index_t top = corner.h - PAD_TOP, left = corner.w - PAD_LEFT;
        offset = input_offset(corner.image, k, top, left);
        UNROLL for (int i = 0; i < PATCH; ++i)
            inside |= in_image(top + i, 0) << i | in_image(0, left + i) << (PATCH + i);
        if (corner.image >= (BATCH_VARIES ? batch : BATCH)) inside = 0;
    }

    static DEVICE bool has_work() { return COUNT == THREADS || threadIdx.x < COUNT; }

    DEVICE void fetch(const float* x, index_t first_k) {
        if (!has_work()) return;
        const unsigned outside = CHANNELS % BLOCK_K == 0 || first_k + k < CHANNELS ? ~inside : ~0u;
        x += offset + input_offset(0, first_k, 0, 0);
        UNROLL for (int i = 0; i < PATCH; ++i) {
            const auto exists = [&](int j) { return !(outside & (1 << i | 1 << (PATCH + j))); };
            UNROLL for (int j = 0; j < PATCH; j += PATCH - 1)
                staged[i][j] = load<float>(x + input_offset(0, 0, i, j), exists(j));
            UNROLL for (int j = 1; j <= TILE; j += X_VEC) {
                const auto run = load<Vec<float, X_VEC>>(x + input_offset(0, 0, i, j), exists(j));
                UNROLL for (int v = 0; v < X_VEC; ++v) staged[i][j + v] = run.get(v);
            }
        }
    }

    DEVICE void deposit(float* smem) const {
        if (!has_work()) return;
        transform_square<InputTransform>(
            [&](int i, int j) { return staged[i][j]; },
            [&](int i, const float* row) {
                UNROLL for (int j = 0; j < PATCH; ++j)
                    store(smem + (i * PATCH + j) * PATCH_POINT + k * PATCH_LINE + tile, row[j]);
            });
    }
};

// The threads of a point load its weights.
struct WeightLoader {
    static constexpr int TEAM = LANES_T * LANES_F, COUNT = BLOCK_K * BLOCK_FILTERS / W_VEC / TEAM;
    using Vector = Vec<float, W_VEC>;

    int point = threadIdx.x / TEAM;
    Vector staged[COUNT];

    static DEVICE unsigned position(int i) { return (i * TEAM + threadIdx.x % TEAM) * W_VEC; }

    DEVICE void fetch(const float* packed, index_t first_k, index_t first_filter) {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            const index_t k = first_k + position(i) / BLOCK_FILTERS, filter = first_filter + position(i) % BLOCK_FILTERS;
            const bool exists = (CHANNELS % BLOCK_K == 0 || k < CHANNELS) && (FILTERS % BLOCK_FILTERS == 0 || filter < FILTERS);
            staged[i] = load<Vector>(packed + (point * CHANNELS + k) * FILTERS + filter, exists);
        }
    }

    DEVICE void deposit(float* smem) const {
        UNROLL for (int i = 0; i < COUNT; ++i) store(smem + point * WEIGHT_POINT + position(i), staged[i]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const float* __restrict__ x, const float* __restrict__ packed, EPILOGUE_PARAMS SIZE_PARAMS) {
    using Run = Vec<float, 4>;
    index_t tile_block = blockIdx.x;
    const index_t first_filter = pop_digit<ceil_div(FILTERS, BLOCK_FILTERS)>(tile_block) * BLOCK_FILTERS;
    const index_t first_tile = tile_block * BLOCK_TILES;
    float* smem = reinterpret_cast<float*>(dynamic_shared());
    float* smem_w = smem + POINTS * PATCH_POINT;

    // Each four lanes form a 2 x 2 square, so that pairs of them share every read.
    const int point = threadIdx.x / (LANES_T * LANES_F), member = threadIdx.x % (LANES_T * LANES_F);
    const int own_tile = 4 * (member % 2 + member / (2 * LANES_F) * 2), own_filter = 4 * (member / 2 % LANES_F);

    PatchLoader patches(first_tile, BATCH_NOW);
    WeightLoader weights;
    patches.fetch(x, 0);
    weights.fetch(packed, 0, first_filter);
    float sums[THREAD_TILES][THREAD_FILTERS] = {};
    _Pragma("unroll 1") for (index_t first_k = 0; first_k < CHANNELS; first_k += BLOCK_K) {
        patches.deposit(smem);
        weights.deposit(smem_w);
        __syncthreads();  // the operands are whole
        const index_t next_k = first_k + BLOCK_K < CHANNELS ? first_k + BLOCK_K : first_k;
        patches.fetch(x, next_k);
        weights.fetch(packed, next_k, first_filter);
        UNROLL for (int k = 0; k < BLOCK_K; ++k) {
            Run a[THREAD_TILES / 4], b[THREAD_FILTERS / 4];
            UNROLL for (int i = 0; i < THREAD_TILES / 4; ++i)
                a[i] = load<Run>(smem + point * PATCH_POINT + own_tile + k * PATCH_LINE + i * 4 * LANES_T);
            UNROLL for (int j = 0; j < THREAD_FILTERS / 4; ++j)
                b[j] = load<Run>(smem_w + point * WEIGHT_POINT + own_filter + k * BLOCK_FILTERS + j * 4 * LANES_F);
            UNROLL for (int i = 0; i < THREAD_TILES; ++i)
                UNROLL for (int j = 0; j < THREAD_FILTERS; ++j) sums[i][j] += a[i / 4].get(i % 4) * b[j / 4].get(j % 4);
        }
        __syncthreads();  // the operands are read
    }

    // Bring each tile's points together, with the output's contiguous axis last.
    constexpr int LINES = CHANNELS_LAST ? THREAD_TILES : THREAD_FILTERS, ALONG = THREAD_TILES * THREAD_FILTERS / LINES;
    UNROLL for (int line = 0; line < LINES; ++line)
        UNROLL for (int at = 0; at < ALONG; at += 4) {
            Run run;
            UNROLL for (int v = 0; v < 4; ++v) run.set(v, CHANNELS_LAST ? sums[line][at + v] : sums[at + v][line]);
            const int i = CHANNELS_LAST ? line : at, j = CHANNELS_LAST ? at : line;
            const int tile = own_tile + i / 4 * 4 * LANES_T + i % 4, filter = own_filter + j / 4 * 4 * LANES_F + j % 4;
            const int offset = CHANNELS_LAST ? product_line(tile) + filter : product_line(filter) + tile;
            store(smem + point * PRODUCT_POINT + offset, run);
        }
    __syncthreads();  // the products are whole

    _Pragma("unroll 2") for (unsigned item = threadIdx.x; item < BLOCK_TILES * BLOCK_FILTERS; item += THREADS) {
        const int line = item / PRODUCT_LINE, at = item % PRODUCT_LINE;
        const Corner corner(first_tile + (CHANNELS_LAST ? line : at));
        const index_t filter = first_filter + (CHANNELS_LAST ? at : line);
        if (corner.image < BATCH_NOW && filter < FILTERS)
            finish_tile(EPILOGUE, corner.image, filter, corner.h, corner.w,
                        [&](int p) { return load<float>(smem + p * PRODUCT_POINT + product_line(line) + at); });
    }
}
