// Filling, copying and comparing arrays. A block takes SPAN neighbouring elements.

using i64 = long long;
using u64 = unsigned long long;

template <class Visit>
DEVICE void for_each(i64 count, Visit visit) {
    const i64 end = min(count, (blockIdx.x + i64(1)) * SPAN);
    for (i64 i = blockIdx.x * i64(SPAN) + threadIdx.x; i < end; i += THREADS) visit(i);
}

// Elements move and compare as unsigned words, so that a NaN keeps its bits.
DEVICE u64 read_word(const void* data, i64 i, int bytes) {
    if (bytes == 4) return static_cast<const unsigned*>(data)[i];
    if (bytes == 2) return static_cast<const unsigned short*>(data)[i];
    return bytes == 8 ? static_cast<const u64*>(data)[i] : static_cast<const unsigned char*>(data)[i];
}

DEVICE void write_word(void* data, i64 i, int bytes, u64 word) {
    if (bytes == 4) static_cast<unsigned*>(data)[i] = word;
    else if (bytes == 2) static_cast<unsigned short*>(data)[i] = word;
    else if (bytes == 8) static_cast<u64*>(data)[i] = word;
    else static_cast<unsigned char*>(data)[i] = word;
}

extern "C" __global__ void __launch_bounds__(THREADS) fill(void* to, i64 count, int bytes, u64 word) {
    for_each(count, [&](i64 i) { write_word(to, i, bytes, word); });
}

// Four axes, innermost first, each with its size and the two strides in elements.
#define AXIS(n) i64 size##n, i64 to##n, i64 from##n
#define WALK(n)                                                                                             \
    if (i) {                                                                                                \
        const i64 outer = i < size##n ? 0 : i / size##n, position = i - outer * size##n;                    \
        to_offset += position * to##n, from_offset += position * from##n, i = outer;                        \
    }

extern "C" __global__ void __launch_bounds__(THREADS)
copy(void* to, const void* from, i64 count, int bytes, AXIS(0), AXIS(1), AXIS(2), AXIS(3)) {
    for_each(count, [&](i64 i) {
        i64 to_offset = 0, from_offset = 0;
        WALK(0) WALK(1) WALK(2) WALK(3)
        write_word(to, to_offset, bytes, read_word(from, from_offset, bytes));
    });
}

extern "C" __global__ void __launch_bounds__(THREADS)
count_differences(const void* a, const void* b, i64 count, int bytes, u64* tally) {
    u64 differences = 0;
    for_each(count, [&](i64 i) { differences += read_word(a, i, bytes) != read_word(b, i, bytes); });
    if (differences) atomicAdd(tally, differences);
}

DEVICE double value_of(u64 word, int type) {
    if (type == FLOAT32) return __int_as_float(int(word));
    if (type == BFLOAT16) return __int_as_float(unsigned(word) << 16);
    if (type == FLOAT16) return half_to_float((unsigned short)word);
    return type == FLOAT64 ? __longlong_as_double(i64(word)) : double(int(word));
}

// The value of the type that a correctly rounded result has.
DEVICE double rounded(double value, int type) {
    if (type == FLOAT64) return value;
    if (type == INT32) return trunc(value);
    const float single = float(value);
    if (type == FLOAT32) return single;
    // An inexact float is made odd, or rounding twice could break a tie that is none.
    int bits = __float_as_int(single);
    if (fabs(single - value) > 0 && bits % 2 == 0) bits += fabs(double(single)) < fabs(value) ? 1 : -1;
    if (type == BFLOAT16) return value != value ? value : __int_as_float((bits + 0x7fffu + (bits >> 16 & 1)) & ~0xffffu);
    return half_to_float(float_to_half(__int_as_float(bits)));
}

// Any error would be within the tolerance of an infinity, so those and NaNs must be matched.
DEVICE bool is_right(double got, double wanted, double relative, double absolute) {
    if (fabs(wanted) <= 1.7976931348623157e308) return fabs(got - wanted) <= absolute + relative * fabs(wanted);
    return got == wanted || (got != got && wanted != wanted);
}

// tally[0] counts the elements that still hold the word `unwritten`. tally[1] becomes the distance from the first wrong
// one to the end of the whole output, which lies `to_end` elements on. Zeros mean that all is well.
extern "C" __global__ void __launch_bounds__(THREADS)
compare(const void* output, const double* expected, i64 count, int bytes, int type, double relative, double absolute,
        u64 unwritten, i64 to_end, u64* tally) {
    u64 missing = 0, distance = 0;
    for_each(count, [&](i64 i) {
        const u64 word = read_word(output, i, bytes);
        const double wanted = relative == 0 && absolute == 0 ? rounded(expected[i], type) : expected[i];
        missing += word == unwritten;
        if (!distance && !is_right(value_of(word, type), wanted, relative, absolute)) distance = to_end - i;
    });
    if (missing) atomicAdd(tally, missing);
    if (distance) atomicMax(tally + 1, distance);
}
