/* solve_python of tables.py, in C. Sums and comparisons come in the same order, so that the tables are equal. */
#include <stdint.h>

enum { KEEP_ALL = 0 };

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* cost arrives filled with infinity, and choice with IMPOSSIBLE. */
void fill_tables(int64_t stages, int64_t slots, const double* forward, const double* backward,
                 const int64_t* activation, const int64_t* saved, const int64_t* forward_temp,
                 const int64_t* backward_temp, double* cost, int16_t* choice) {
#define ROW(first, last) (((first) * stages + (last)) * (slots + 1))
    /* By length: with a stage of size 0, an interval depends on shorter ones at the very same m. */
    for (int64_t length = 0; length < stages; ++length) {
        for (int64_t first = 0, last = length; last < stages; ++first, ++last) {
            double* best = cost + ROW(first, last);
            int16_t* chosen = choice + ROW(first, last);
            const int64_t gradient = last < stages - 1 ? activation[last + 1] : 0;

            int64_t need = saved[first] + larger(gradient + forward_temp[first],
                                                 activation[first] + activation[first + 1] + backward_temp[first]);
            for (int64_t m = need; m <= slots; ++m) {
                const double rest = length ? cost[ROW(first + 1, last) + m - saved[first]] : 0.0;
                const double time = forward[first] + backward[first] + rest;
                if (time < best[m]) best[m] = time, chosen[m] = KEEP_ALL;
            }

            double passing = 0.0;
            need = 0;
            for (int64_t split = first + 1; split <= last; ++split) {
                const int64_t stage = split - 1, own_input = stage > first ? activation[stage] : 0;
                need = larger(need, gradient + own_input + activation[split] + forward_temp[stage]);
                passing += forward[stage];
                const double *right = cost + ROW(split, last), *left = cost + ROW(first, stage);
                const int64_t kept = activation[split];
                for (int64_t m = need; m <= slots; ++m) {
                    const double time = passing + right[m - kept] + left[m];
                    if (time < best[m]) best[m] = time, chosen[m] = (int16_t)split;
                }
            }
        }
    }
}
