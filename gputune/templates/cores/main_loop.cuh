// The one main loop: for each group, sums[m][n] = sum over k of A[m][k] * B[n][k], a BLOCK_M x BLOCK_N tile a block.
// Blocks lie STEP_N apart along n, which is less than BLOCK_N where they keep to whole images.
#include "cores/tile_loader.cuh"

constexpr index_t BLOCKS_M = ceil_div(M, BLOCK_M), BLOCKS_N = ceil_div(N, STEP_N);

DEVICE constexpr int next_power_of_two(int size) { return size > 1 ? 2 * next_power_of_two((size + 1) / 2) : 1; }

// Blocks walk down bands of SWIZZLE tiles, so that those which run together share rows and columns in L2.
DEVICE BlockCorner block_corner(index_t rows = M, index_t columns = N) {
    const uindex_t down = ceil_div(rows, BLOCK_M), across = ceil_div(columns, STEP_N);
    const uindex_t group = Task().tile / (down * across), tile = Task().tile % (down * across);
    const index_t band = tile / (SWIZZLE * across);
    const uindex_t in_band = tile % (SWIZZLE * across);
    const uindex_t height = down % SWIZZLE ? smaller<index_t>(SWIZZLE, down - band * SWIZZLE) : SWIZZLE;
    return {{GROUPS > 1 ? index_t(group) : 0, rows, columns}, index_t(band * SWIZZLE + in_band % height) * BLOCK_M,
            index_t(in_band / height) * STEP_N};
}

template <class A, class B>
struct Pipeline {
    using TileA = SharedTile<A, next_power_of_two(BLOCK_M)>;
    using TileB = SharedTile<B, next_power_of_two(BLOCK_N)>;
#if SPLIT_FLOATS
    using WarpCore = SplitCore<TileA, TileB>;
#else
    using WarpCore = Core<TileA, TileB>;
#endif
    static constexpr int STAGE_BYTES = PARTS * (TileA::SIZE + TileB::SIZE) * sizeof(stored_t);
    static constexpr int STEPS = SLICE_K / WarpCore::STEP_K, AHEAD = STAGES > 2 ? STAGES - 1 : REGISTER_TILES;
    static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES, "the launch must cover every stage");

    TileLoader<A, TileA, BLOCK_M, RAGGED_M> loader_a;
    WeightLoader<B, TileB, STEP_N, RAGGED_N, TileA::ROWS> loader_b;
    WarpCore core;
    index_t first_tile = Task().first_k_tile(), tiles = Task().k_tiles();

    DEVICE Pipeline(const scalar_t* a, WeightSource b, BlockCorner corner)
        : loader_a(a, corner.group, corner.m, corner.group.rows), loader_b(b, corner.group, corner.n, corner.group.columns),
          core(Warp{}) {}

    static DEVICE stored_t* smem_a(int stage) { return reinterpret_cast<stored_t*>(dynamic_shared() + stage); }
    static DEVICE stored_t* smem_b(int stage) { return smem_a(stage) + PARTS * TileA::SIZE; }
    // A stage is named by its offset in shared memory.
    static DEVICE int after(int stage) {
        return STAGES == 2 ? stage ^ STAGE_BYTES : stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    // Start a tile on its way: into registers, or with three stages and more, straight into shared memory.
    DEVICE void request(index_t tile, int stage, int set) {
        if constexpr (STAGES > 2) {
            if (tile < tiles) {
                loader_a.copy(first_tile + tile, smem_a(stage));
                loader_b.copy(first_tile + tile, smem_b(stage));
            }
            commit_copies();
        } else {
            // Past the end, fetch the last tile again: ptxas would move a branch, and its loads, below the arithmetic.
            loader_a.fetch(first_tile + smaller(tile, tiles - 1), set);
            loader_b.fetch(first_tile + smaller(tile, tiles - 1), set);
        }
    }

    DEVICE void deposit(int stage, int set) {
#if SCALED
        // All before the first store, which ptxas would let no load pass.
        loader_a.read_factors();
        loader_b.read_factors();
#endif
        loader_a.deposit(smem_a(stage), set);
        loader_b.deposit(smem_b(stage), set);
    }

    // Make the oldest requested tile readable in `stage`.
    DEVICE void publish(int stage, int set) {
        if constexpr (STAGES > 2) {
            wait_copies<STAGES - 2>();
#if ROUNDS_TO_TF32
            loader_a.round_copies(smem_a(stage));
            loader_b.round_copies(smem_b(stage));
#endif
        } else {
            if (STAGES == 1) __syncthreads();  // the only stage is still being read
            deposit(stage, set);
        }
        __syncthreads();  // the tile is whole
    }

    // `set` is the registers that the tile came through.
    template <class Body>
    DEVICE void for_each_tile(Body body) {
        _Pragma("unroll 1") for (index_t tile = 0; tile + REGISTER_TILES <= tiles; tile += REGISTER_TILES)
            UNROLL for (int set = 0; set < REGISTER_TILES; ++set) body(tile + set, set);
        if (tiles % REGISTER_TILES) body(tiles - 1, 0);
    }

    DEVICE void start() {
        UNROLL for (int tile = 0; tile < AHEAD; ++tile) request(tile, tile * STAGE_BYTES, tile);
    }

    DEVICE void run() {
        if constexpr (EARLY) store_early();
        else store_last();
    }

    DEVICE void store_last() {
        int stage = 0, free_stage = (STAGES - 1) * STAGE_BYTES;
        publish(stage, 0);
        typename WarpCore::Fragment current, next;
        core.read(current, smem_a(stage), smem_b(stage), 0);
        for_each_tile([&](index_t tile, int set) {
            request(tile + AHEAD, free_stage, set);
            UNROLL for (int step = 1; step <= STEPS; ++step) {
                // The last step's operands are in registers already, so its arithmetic covers the change of stage.
                const bool wraps = step == STEPS;
                if (!WarpCore::PRELOADS) core.multiply(current);
                if (wraps && (K_TILES > SPLIT_K || WHOLE_TILES)) {
                    free_stage = stage;
                    stage = after(stage);
                    publish(stage, (set + 1) % REGISTER_TILES);
                }
                core.read(next, smem_a(stage), smem_b(stage), step % STEPS * WarpCore::STEP_K);
                if (WarpCore::PRELOADS) core.multiply(current);
                current = next;
            }
        });
    }

    // The next tile is stored long before the barrier, and its registers are refilled at once. The barrier ends the loop's
    // body, where ptxas cannot move it below the last step's arithmetic. That step's place in the first round has zeros.
    DEVICE void store_early() {
        int stage = 0;
        deposit(stage, 0);
        request(1, 0, 0);
        __syncthreads();  // the first tile is whole
        typename WarpCore::Fragment current = {}, next;
        for_each_tile([&](index_t tile, int) {
            UNROLL for (int step = 0; step < STEPS; ++step) {
                core.read(next, smem_a(stage), smem_b(stage), step * WarpCore::STEP_K);
                if (step == (STEPS - 1) / 2) {
                    deposit(after(stage), 0);
                    request(tile + 2, 0, 0);
                }
                core.multiply(current);
                current = next;
            }
            stage = after(stage);
            __syncthreads();  // the next tile is whole, and this one is done with
        });
        core.multiply(current);
    }
};
