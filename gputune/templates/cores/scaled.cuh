// A product of bfloat16 or float32 operands on float16 tensor cores. Each row of an operand is scaled as its line's extent
// allows, on its way into shared memory. A sum that the digits lost there could spoil is computed again in float32.
//
// An operand also provides line(group, i): the line that its row i lies in.
#include "cores/extents.cuh"

constexpr int PARTS = sizeof(scalar_t) / 2;  // a float32 is the sum of a high and a low float16

// For a tensor [outer][LENGTH][INNER] whose lines run along the middle axis.
template <index_t LENGTH, index_t INNER, int VEC, int CHUNKS>
DEVICE void find_extents(const scalar_t* data, unsigned* extents, index_t outer) {
    constexpr int TEAM = INNER == 1 ? 32 : 1;
    index_t line = index_t(blockIdx.x) * (FLAT_THREADS / TEAM) + threadIdx.x / TEAM;
    const index_t inner = pop_digit<INNER>(line), chunk = pop_digit<CHUNKS>(line);
    if (line >= outer) return;
    Extent extent;
    extent.scan(chunk * TEAM + threadIdx.x % TEAM, CHUNKS * TEAM, LENGTH / VEC, [&](index_t piece, bool exists) {
        return load<Vec<scalar_t, VEC>>(data + (line * LENGTH + piece * VEC) * INNER + inner, exists);
    });
    extent.publish<TEAM>(extents + (line * INNER + inner) * CHUNKS + chunk);
}

// For A's rows and then B's, behind all else in shared memory.
DEVICE float* row_factors() { return reinterpret_cast<float*>(dynamic_shared() + SHARED_BYTES); }
DEVICE float* row_doubts() { return row_factors() + SCALED_ROWS; }

// Those of VEC neighbours along a line of the tile.
template <class Tile, int VEC>
struct Factors {
    static constexpr int WIDTH = Tile::K_MAJOR ? 1 : smaller(VEC, 4), COUNT = Tile::K_MAJOR ? 1 : VEC / WIDTH;
    Vec<float, WIDTH> runs[COUNT];

    DEVICE void read(int row, bool active) {
        UNROLL for (int i = 0; i < COUNT; ++i) runs[i] = load<Vec<float, WIDTH>>(row_factors() + row + i * WIDTH, active);
    }

    // The low parts lie a tile further on.
    DEVICE void store_scaled(f16* to, const Vec<scalar_t, VEC>& values, bool active) const {
        Vec<f16, VEC> high = {}, low = {};
        UNROLL for (int v = 0; v < VEC; ++v) {
            const float scaled = values.get(v) * runs[v / WIDTH % COUNT].get(v % WIDTH);
            high.set(v, scaled);
            if (PARTS == 2) low.set(v, scaled - high.get(v));
        }
        store(to, high, active);
        if (PARTS == 2) store(to + Tile::SIZE, low, active);
    }
};

// Three products make one. Tensor cores truncate, so each step's are summed apart, the small ones first.
template <class TileA, class TileB>
struct SplitCore : Core<TileA, TileB> {
    using Base = Core<TileA, TileB>;
    using Base::Base;
    struct Fragment { typename Base::Fragment high, low; };

    DEVICE void read(Fragment& f, const f16* smem_a, const f16* smem_b, int k) const {
        Base::read(f.high, smem_a, smem_b, k);
        Base::read(f.low, smem_a + TileA::SIZE, smem_b + TileB::SIZE, k);
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < Base::TILES_M; ++i) {
            float step[Base::TILES_N][8] = {};
            Base::multiply_row(step, f.low.a[i], f.high.b);
            Base::multiply_row(step, f.high.a[i], f.low.b);
            Base::multiply_row(step, f.high.a[i], f.high.b);
            UNROLL for (int at = 0; at < 8 * Base::TILES_N; ++at) this->sum(8 * Base::TILES_N * i + at) += step[at / 8][at % 8];
        }
    }
};

template <class A, class B, int ROWS_A>
struct Scaling {
    static constexpr int MARK = 0x7fc0face;  // a NaN that no arithmetic makes
    const scalar_t *a, *b;
    BlockCorner corner;

    // The sums of a row that lost digits must reach DOUBT. Those of a row of zeros need not, and none will do for a row
    // with an infinity or a NaN.
    template <class Operand, int CHUNKS, int ROWS>
    DEVICE void note_rows(const unsigned* extents, int place, index_t first, index_t all) const {
        UNROLL for (int at = 0; at < ROWS; at += THREADS) {
            const int row = at + threadIdx.x;
            if (row >= ROWS) break;
            const auto extent = Extent::of<CHUNKS>(extents, Operand::line(corner.group, smaller(first + row, all - 1)));
            const int power = extent.power(126);
            store(row_factors() + place + row, power_of_two(power));
            const float doubt = extent.is_zero() ? -1.0f * DOUBT : extent.is_exact(power) ? 0.0f : DOUBT;
            store(row_doubts() + place + row, extent.is_finite() ? doubt : power_of_two(128));
        }
    }

    DEVICE void prepare(const unsigned* extents_a, const unsigned* extents_b) const {
        note_rows<A, A_CHUNKS, ROWS_A>(extents_a, 0, corner.m, corner.group.rows);
        note_rows<B, B_CHUNKS, SCALED_ROWS - ROWS_A>(extents_b, ROWS_A, corner.n, corner.group.columns);
        __syncthreads();  // the rows' factors are in
    }

    DEVICE bool exists(Spot at) const {
        return (!RAGGED_M || corner.m + at.m < corner.group.rows) && (!RAGGED_N || corner.n + at.n < corner.group.columns)
               && (STEP_N == BLOCK_N || at.n < STEP_N);
    }

    // Undoes the scaling. A sum in doubt gets a mark, and is made anew. Other NaNs stay, so that they show up faults.
    template <class WarpCore>
    DEVICE void restore(WarpCore& core) const {
        bool has_doubt = false;
        UNROLL for (int i = 0; i < WarpCore::SUMS; ++i) {
            const Spot at = core.spot_of_sum(i);
            const int power = 2 * 127 - (load<int>(row_factors() + at.m) >> 23) - (load<int>(row_factors() + ROWS_A + at.n) >> 23);
            const float doubt = load<float>(row_doubts() + at.m) + load<float>(row_doubts() + ROWS_A + at.n);
            const bool is_sure = !(fabsf(core.sum(i)) < doubt) && doubt != power_of_two(128);
            const float restored = core.sum(i) * power_of_two(power >> 1) * power_of_two(power - (power >> 1));
            core.sum(i) = is_sure ? restored : __int_as_float(MARK);
            has_doubt |= !is_sure;
        }
        if (__any_sync(0xffffffffu, has_doubt)) make_anew(core);
    }

    // In each round, every lane that has one names its next marked sum, and the warp computes those in turn.
    template <class WarpCore>
    DEVICE void make_anew(WarpCore& core) const {
        _Pragma("unroll 1") for (int next = -1;;) {
            const int done = next;
            next = WarpCore::SUMS;
            UNROLL for (int i = WarpCore::SUMS - 1; i >= 0; --i)
                if (i > done && __float_as_int(core.sum(i)) == MARK) next = i;
            if (!__any_sync(0xffffffffu, next < WarpCore::SUMS)) return;
            const Spot own = core.spot_of_sum(next);
            const unsigned asking = __ballot_sync(0xffffffffu, next < WarpCore::SUMS && exists(own));
            float result = 0.0f;
            _Pragma("unroll 1") for (int lane = 0; lane < 32; ++lane) {
                if (!(asking >> lane & 1)) continue;
                const float sum = plain_sum(__shfl_sync(0xffffffffu, own.m, lane), __shfl_sync(0xffffffffu, own.n, lane));
                if (lane == threadIdx.x % 32) result = sum;
            }
            UNROLL for (int i = 0; i < WarpCore::SUMS; ++i)
                if (i == next) core.sum(i) = result;
        }
    }

    DEVICE float plain_sum(int m, int n) const {
        const auto row_a = A::row(corner.group, corner.m + m);
        const auto row_b = B::row(corner.group, corner.n + n);
        float sum = 0.0f;
        _Pragma("unroll 8") for (index_t first = 0; first < K; first += 32) {
            const uindex_t k = first + threadIdx.x % 32;
            const Element x = A::locate(row_a, k / BLOCK_K, k % BLOCK_K), y = B::locate(row_b, k / BLOCK_K, k % BLOCK_K);
            sum += load_float(a + x.offset, x.exists && k < K) * load_float(b + y.offset, y.exists && k < K);
        }
        UNROLL for (int mask = 1; mask < 32; mask *= 2) sum += __shfl_xor_sync(0xffffffffu, sum, mask);
        return sum;
    }
};
