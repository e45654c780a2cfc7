// The one main loop: for each group, sums[m][n] = sum over k of A[m][k] * B[n][k], a BLOCK_M x BLOCK_N tile a block.
// blockIdx.x names the group and the tile, and blockIdx.y one of the SPLIT_K shares of the depth.
#include "cores/tile_loader.cuh"
#include CORE_HEADER

static_assert(THREADS == BLOCK_M / WARP_M * (BLOCK_N / WARP_N) * 32, "the warp tiles must fill the block tile");

constexpr index_t BLOCKS_M = ceil_div(M, BLOCK_M), BLOCKS_N = ceil_div(N, BLOCK_N);
constexpr index_t K_TILES = ceil_div(K, BLOCK_K * SPLIT_K);

struct BlockCorner { index_t group, m, n; };

// Blocks walk down bands of SWIZZLE tiles, so that those which run together share rows and columns in L2.
DEVICE BlockCorner block_corner() {
    index_t group = blockIdx.x;
    index_t band = pop_digit<BLOCKS_M * BLOCKS_N>(group);
    const uindex_t in_band = pop_digit<SWIZZLE * BLOCKS_N>(band);
    const uindex_t height = BLOCKS_M % SWIZZLE ? smaller<index_t>(SWIZZLE, BLOCKS_M - band * SWIZZLE) : SWIZZLE;
    return {GROUPS > 1 ? group : 0, index_t(band * SWIZZLE + in_band % height) * BLOCK_M,
            index_t(in_band / height) * BLOCK_N};
}

template <class A, class B>
struct Pipeline {
    using TileA = SharedTile<A, BLOCK_M>;
    using TileB = SharedTile<B, BLOCK_N>;
    using WarpCore = Core<TileA, TileB>;
    static constexpr int STAGE_BYTES = (TileA::SIZE + TileB::SIZE) * sizeof(scalar_t);
    static constexpr int STEPS = BLOCK_K / WarpCore::STEP_K;
    static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES, "the launch must cover every stage");

    TileLoader<A, TileA> loader_a;
    TileLoader<B, TileB> loader_b;
    WarpCore core;
    index_t first_tile = SPLIT_K > 1 ? index_t(blockIdx.y) * K_TILES : 0;

    DEVICE Pipeline(const scalar_t* a, const scalar_t* b, BlockCorner corner)
        : loader_a(a, corner.group, corner.m), loader_b(b, corner.group, corner.n),
          core(threadIdx.x / 32 / (BLOCK_N / WARP_N) * WARP_M, threadIdx.x / 32 % (BLOCK_N / WARP_N) * WARP_N,
               threadIdx.x % 32) {}

    static DEVICE scalar_t* smem_a(int stage) { return reinterpret_cast<scalar_t*>(dynamic_shared() + stage); }
    static DEVICE scalar_t* smem_b(int stage) { return smem_a(stage) + TileA::SIZE; }
    // A stage is named by its offset in shared memory.
    static DEVICE int after(int stage) {
        return STAGES == 2 ? stage ^ STAGE_BYTES : stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    // Start a tile on its way: into registers, or with three stages and more, straight into shared memory.
    DEVICE void request(index_t tile, int stage) {
        if constexpr (STAGES > 2) {
            if (tile < K_TILES) {
                loader_a.copy(first_tile + tile, smem_a(stage));
                loader_b.copy(first_tile + tile, smem_b(stage));
            }
            commit_copies();
        } else {
            // Past the end, fetch the last tile again: ptxas would move a branch, and its loads, below the arithmetic.
            loader_a.fetch(first_tile + smaller(tile, K_TILES - 1));
            loader_b.fetch(first_tile + smaller(tile, K_TILES - 1));
        }
    }

    // Make the oldest requested tile readable in `stage`.
    DEVICE void publish(int stage) {
        if constexpr (STAGES > 2) {
            wait_copies<STAGES - 2>();
        } else {
            if (STAGES == 1) __syncthreads();  // the only stage is still being read
            loader_a.deposit(smem_a(stage));
            loader_b.deposit(smem_b(stage));
        }
        __syncthreads();  // the tile is whole
    }

    DEVICE void run() {
        constexpr int AHEAD = STAGES > 2 ? STAGES - 1 : 1;
        UNROLL for (int tile = 0; tile < AHEAD; ++tile) request(tile, tile * STAGE_BYTES);
        int stage = 0, free_stage = (STAGES - 1) * STAGE_BYTES;
        publish(stage);

        typename WarpCore::Fragment current, next;
        core.read(current, smem_a(stage), smem_b(stage), 0);
        _Pragma("unroll 1") for (index_t tile = 0; tile < K_TILES; ++tile) {
            request(tile + AHEAD, free_stage);
            UNROLL for (int step = 1; step <= STEPS; ++step) {
                // The last step's operands are in registers already, so its arithmetic covers the change of stage.
                const bool wraps = step == STEPS;
                if (!WarpCore::PRELOADS) core.multiply(current);
                if (wraps && K_TILES > 1) {
                    free_stage = stage;
                    stage = after(stage);
                    publish(stage);
                }
                core.read(next, smem_a(stage), smem_b(stage), step % STEPS * WarpCore::STEP_K);
                if (WarpCore::PRELOADS) core.multiply(current);
                current = next;
            }
        }
    }
};

// Compute this block's tile, and call write(group, m, n, sums) for each run of WRITE_VEC sums inside the matrix.
template <class A, class B, class Write>
DEVICE void multiply_tile(const scalar_t* a, const scalar_t* b, Write write) {
    constexpr int RUN = Pipeline<A, B>::WarpCore::RUN;
    static_assert(N % WRITE_VEC == 0 && RUN % WRITE_VEC == 0, "a written vector must not straddle an edge");
    const BlockCorner corner = block_corner();
    Pipeline<A, B> pipeline(a, b, corner);
    pipeline.run();
    pipeline.core.drain([&](int tile_m, int tile_n, const float* sums) {
        UNROLL for (int i = 0; i < RUN; i += WRITE_VEC) {
            const index_t m = corner.m + tile_m, n = corner.n + tile_n + i;
            if ((M % BLOCK_M == 0 || m < M) && (N % BLOCK_N == 0 || n < N)) write(corner.group, m, n, sums + i);
        }
    });
}

// The same, into plain float32 matrices: [SPLIT_K][GROUPS][M][N].
template <class A, class B>
DEVICE void multiply_tile_into(const scalar_t* a, const scalar_t* b, float* products) {
    multiply_tile<A, B>(a, b, [&](index_t group, index_t m, index_t n, const float* sums) {
        Vec<float, WRITE_VEC> run;
        UNROLL for (int i = 0; i < WRITE_VEC; ++i) run.set(i, sums[i]);
        store(products + ((index_t(blockIdx.y) * GROUPS + group) * M + m) * N + n, run);
    });
}
