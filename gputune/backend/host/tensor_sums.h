// Sums as tensor cores round them, by the rule that Khattak and Mikaitis measured. It is part of runtime.cpp.
//
// A step takes a few exact products and the running sum. It truncates each a fixed number of bits below their largest
// exponent, where a product's is the sum of its factors'. It adds them, and truncates the result to float32.
#pragma once

namespace gputune {
namespace {

using Doubles = double __attribute__((vector_size(16)));
using Bits = long long __attribute__((vector_size(16)));
using Whole = int __attribute__((vector_size(8)));

Doubles larger(Doubles a, Doubles b) { return a > b ? a : b; }
Doubles truncated(Doubles x) { return __builtin_convertvector(__builtin_convertvector(x, Whole), Doubles); }

// Two to each one's exponent, or zero. A subnormal number has that of the smallest normal one.
Doubles binade(Doubles x, double smallest) {
    const Doubles power = Doubles(Bits(x) & 0x7ffll << 52);
    return power == 0 ? power : larger(power, Doubles{smallest, smallest});
}

// c[m][n] += a[m][k] * b[k][n], for sides of up to 16. A T4 is taken to round as an A100 does.
void tensor_sums(float* c, const float* a, const float* b, int m, int n, int k, TensorType type, int capability) {
    const int generation = capability < 75 ? 0 : capability < 90 ? 1 : 2;
    const int products = type == TensorType::tf32 ? 4 : 4 << generation;
    const double units = 0x1p23 * (1 << generation), smallest = type == TensorType::f16 ? 0x1p-14 : 0x1p-126;
    Doubles right[8][16], right_binades[8][16], left[16], left_binades[16];
    for (int j = 0; j < n / 2; ++j)
        for (int at = 0; at < k; ++at)
            right_binades[j][at] = binade(right[j][at] = Doubles{b[at * n + 2 * j], b[at * n + 2 * j + 1]}, smallest);
    for (int i = 0; i < m; ++i, a += k) {
        for (int at = 0; at < k; ++at) left_binades[at] = binade(left[at] = Doubles{a[at], a[at]}, smallest);
        for (int j = 0; j < n / 2; ++j, c += 2) {
            Doubles sum = {c[0], c[1]};
            for (int first = 0; first < k; first += products) {
                Doubles top = larger(binade(sum, 0x1p-126), Doubles{0x1p-300, 0x1p-300});
                for (int at = first; at < first + products; ++at) top = larger(left_binades[at] * right_binades[j][at], top);
                const Doubles scale = Doubles((0x7fell << 52) - Bits(top)) * units;  // units / top
                Doubles plain = sum, total = truncated(sum * scale);
                for (int at = first; at < first + products; ++at) {
                    const Doubles product = left[at] * right[j][at];
                    plain += product, total += truncated(product * scale);
                }
                sum = plain - plain == 0 ? Doubles(Bits(total * top * (1 / units)) & -1ll << 29) : plain;
            }
            c[0] = sum[0], c[1] = sum[1];
        }
    }
}

}  // namespace
}  // namespace gputune
