// Group norm with a gain, an offset and an activation. SPAN groups of an image form a slab, which CHUNKS blocks share.
// The first launch finds each block's moments. In the second, each block merges those, and writes its share.
// A block that has a whole slab does both in one launch.
#include "cores/common.cuh"

// A slab is rows of COLUMNS vectors. In NHWC a row is a pixel; in NCHW the slab is one group, and a row is one vector.
constexpr int GROUP = CHANNELS / GROUPS, SLABS = GROUPS / SPAN;
constexpr int COLUMNS = IS_NHWC ? SPAN * GROUP / VEC : 1, ROWS = THREADS / COLUMNS;
constexpr int STRIDE = IS_NHWC ? CHANNELS : VEC;
// RUN neighbours in a vector are always of one group, and share a slot.
constexpr int RUN = IS_NHWC ? smaller(GROUP & -GROUP, VEC) : VEC, SLOTS = VEC / RUN;
constexpr int GROUP_SLOTS = IS_NHWC ? GROUP / RUN : 1;
constexpr index_t ROUND = index_t(CHUNKS) * ITEMS * ROWS;
static_assert(GROUPS % SPAN == 0 && (IS_NHWC || SPAN == 1), "slabs must be whole groups");
static_assert(ROWS > 0 && (!IS_NHWC || SPAN * GROUP % VEC == 0), "a row must be whole vectors, each with a thread");

using Vector = Vec<scalar_t, VEC>;
using Single = Vec<scalar_t, 1>;  // converted late, so that nothing waits for its load

// The mean is counted from the group's first value, and the squares from the mean, so a large mean cancels nothing.
struct alignas(16) Moments {
    float count, mean, squares;
};

DEVICE float across_team(float value) {
    UNROLL for (int mask = TEAM / 2; mask; mask /= 2) value += __shfl_xor_sync(0xffffffffu, value, mask);
    return value;
}

// A team of lanes merges each group's COUNT parts, in a fixed order.
template <int COUNT, class Place, class Finish>
DEVICE void merge_groups(Place place, Finish finish) {
    for (int first = 0; first < SPAN; first += THREADS / TEAM) {
        if (first + int(threadIdx.x / 32) * (32 / TEAM) >= SPAN) return;
        const int group = first + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
        const auto part = [&](int at) { return load<Moments>(place(group, at), group < SPAN && at < COUNT); };
        float count = 0.0f, sum = 0.0f, squares = 0.0f;
        _Pragma("unroll 8") for (int at = 0; at < COUNT; at += TEAM) {
            const Moments own = part(at + member);
            count += own.count, sum += own.count * own.mean;
        }
        count = across_team(count);
        const float mean = across_team(sum) / fmaxf(count, 1.0f);
        _Pragma("unroll 8") for (int at = 0; at < COUNT; at += TEAM) {
            const Moments own = part(at + member);
            squares += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
        }
        squares = across_team(squares);
        if (member == 0 && group < SPAN) finish(group, Moments{count, mean, squares});
    }
}

// A thread's rows of its slab.
struct Share {
    const index_t pixels, slab = blockIdx.x / CHUNKS, chunk = blockIdx.x % CHUNKS;
    const int column = threadIdx.x % COLUMNS, own_row = threadIdx.x / COLUMNS, channel = slab % SLABS * (SPAN * GROUP);
    const index_t start = IS_NHWC ? slab / SLABS * pixels * CHANNELS + channel : slab * GROUP * pixels;
    const index_t rows = own_row >= ROWS ? 0 : IS_NHWC ? pixels : GROUP * pixels / VEC;
    index_t row = chunk * (ITEMS * ROWS) + own_row;

    DEVICE bool has(int item) const { return row + item * ROWS < rows; }
    DEVICE index_t offset(int item) const { return start + (row + item * ROWS) * STRIDE + column * VEC; }
    DEVICE index_t moments_of(int group) const { return (slab * SPAN + group) * CHUNKS; }
    DEVICE int group_of(int slot) const { return IS_NHWC ? (column * SLOTS + slot) / GROUP_SLOTS : 0; }
    DEVICE Single first_value(const scalar_t* x, int slot) const { return load<Single>(x + start + group_of(slot) * GROUP); }

    DEVICE void read(Vector (&to)[ITEMS], const scalar_t* x) const {
        UNROLL for (int item = 0; item < ITEMS; ++item) to[item] = load<Vector>(x + offset(item), has(item));
    }
};

template <class Finish>
DEVICE void find_moments(Share share, const scalar_t* __restrict__ x, Finish finish) {
    Vector xs[ITEMS];
    share.read(xs, x);
    // A thread sums around its own first value.
    Single firsts[SLOTS];
    float centres[SLOTS], sums[SLOTS] = {}, squares[SLOTS] = {}, count = 0.0f;
    UNROLL for (int slot = 0; slot < SLOTS; ++slot)
        firsts[slot] = share.first_value(x, slot), centres[slot] = xs[0].get(slot * RUN);
    _Pragma("unroll 1") while (share.has(0)) {
        UNROLL for (int item = 0; item < ITEMS; ++item) {
            if (!share.has(item)) continue;
            count += RUN;
            UNROLL for (int i = 0; i < VEC; ++i) {
                const float value = xs[item].get(i) - centres[i / RUN];
                sums[i / RUN] += value, squares[i / RUN] += value * value;
            }
        }
        share.row += ROUND;
        share.read(xs, x);
    }
    Moments* smem = reinterpret_cast<Moments*>(dynamic_shared());
    const float each = 1.0f / fmaxf(count, 1.0f);
    UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
        const float rest = sums[slot] * each;
        const Moments own = {count, centres[slot] - firsts[slot].get(0) + rest, squares[slot] - sums[slot] * rest};
        store(smem + threadIdx.x * SLOTS + slot, own);
    }
    __syncthreads();
    merge_groups<ROWS * GROUP_SLOTS>(
        [&](int group, int at) { return smem + (at / GROUP_SLOTS * SPAN + group) * GROUP_SLOTS + at % GROUP_SLOTS; },
        finish);
}

#if !IS_WHOLE
extern "C" __global__ void __launch_bounds__(THREADS)
ENTRY(_moments)(const scalar_t* __restrict__ x, Moments* __restrict__ moments SIZE_PARAMS) {
    const Share share{PIXELS_NOW};
    find_moments(share, x, [&](int group, Moments all) { store(moments + share.moments_of(group) + share.chunk, all); });
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, const scalar_t* __restrict__ bias,
#if !IS_WHOLE
        const Moments* __restrict__ moments,
#endif
        scalar_t* __restrict__ y SIZE_PARAMS) {
    Share share{PIXELS_NOW};
    Vector xs[ITEMS];
    share.read(xs, x);
    const Vector gains = load<Vector>(w + share.channel + share.column * VEC, IS_NHWC);
    const Vector offsets = load<Vector>(bias + share.channel + share.column * VEC, IS_NHWC);
    Single firsts[SLOTS];
    UNROLL for (int slot = 0; slot < SLOTS; ++slot) firsts[slot] = share.first_value(x, slot);

    float2* smem = reinterpret_cast<float2*>(dynamic_shared() + IS_WHOLE * THREADS * SLOTS * sizeof(Moments));
    const auto publish = [&](int group, Moments all) {
        const float variance = all.squares / all.count;
        store(smem + group, make_float2(all.mean, rsqrtf((variance < 0.0f ? 0.0f : variance) + EPS)));
    };
#if IS_WHOLE
    find_moments(share, x, publish);
#else
    merge_groups<CHUNKS>([&](int group, int at) { return moments + share.moments_of(group) + at; }, publish);
#endif
    __syncthreads();
    float2 statistics[SLOTS];  // the mean, and the scale
    UNROLL for (int slot = 0; slot < SLOTS; ++slot) statistics[slot] = load<float2>(smem + share.group_of(slot));

    _Pragma("unroll 1") while (share.has(0)) {
        UNROLL for (int item = 0; item < ITEMS; ++item) {
            if (!share.has(item)) continue;
            // In NCHW a vector may run on into further channels.
            constexpr bool STRADDLES = PIXELS_VARIES || PIXELS % VEC;
            const uindex_t place = (share.row + item * ROWS) * VEC, pixels = share.pixels;
            Vector result = {};
            UNROLL for (int i = 0; i < VEC; ++i) {
                const index_t channel = share.channel + (place + (STRADDLES ? i : 0)) / pixels;
                const float gain = IS_NHWC ? gains.get(i) : load_float(w + channel);
                const float offset = IS_NHWC ? offsets.get(i) : load_float(bias + channel);
                const float2 own = statistics[i / RUN];
                const float v = (xs[item].get(i) - firsts[i / RUN].get(0) - own.x) * (own.y * gain) + offset;
                result.set(i, ACTIVATION);
            }
            store(y + share.offset(item), result);
        }
        share.row += ROUND;
        share.read(xs, x);
    }
}
