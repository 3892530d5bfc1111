// The kernels of a decoding pass on a CPU, in fp32. They read their operands where they lie. `cpu_kernels.py`
// compiles this file for the machine that it runs on. It is plain C, with GCC's and Clang's vector types.

#include <math.h>
#include <stdint.h>
#include <string.h>

// A block of products keeps ROWS x COLUMNS sums in registers.
#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 3 };
#else
enum { LANES = 4, ROWS = 3 };
#endif
enum { COLUMNS = 4, KEYS_AT_ONCE = 64, CACHE_LINE = 16 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 4")

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE floats load(const float *from) { return *(const floats *)from; }

INLINE float sum_lanes(floats lanes) {
    union { floats whole; quad parts[LANES / 4]; } split = {lanes};
    quad sum = split.parts[0];
    UNROLL for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// out[row][column] = left[row] . right[column], for vectors of `size`. Meanwhile it prefetches `ahead` such vectors
// from `next`. `rows` is a constant wherever this is inlined.
INLINE void block(int rows, const float *left, const float *const *right, int64_t size, float out[][COLUMNS],
                  const float *next, int ahead) {
    floats sums[ROWS][COLUMNS] = {0};
    int64_t at = 0;
    for (; at + LANES <= size; at += LANES) {
        for (int part = 0; part < ahead; part++) __builtin_prefetch(next + at * ahead + part * LANES, 0, 2);
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            floats factor = load(right[column] + at);
            UNROLL for (int row = 0; row < rows; row++) sums[row][column] += factor * load(left + row * size + at);
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int column = 0; column < COLUMNS; column++) out[row][column] = sum_lanes(sums[row][column]);
    }
    for (; at < size; at++) {
        for (int row = 0; row < rows; row++) {
            for (int column = 0; column < COLUMNS; column++) out[row][column] += left[row * size + at] * right[column][at];
        }
    }
}

// `block` for any number of rows. The prefetching of COLUMNS vectors is spread over the blocks, to overlap their work.
INLINE void products(int64_t rows, const float *left, const float *const *right, int64_t size, float out[][COLUMNS],
                     const float *next) {
    int64_t blocks = (rows + ROWS - 1) / ROWS;
    int share = (COLUMNS + blocks - 1) / blocks, due = next ? COLUMNS : 0;
    for (int64_t row = 0; row < rows; row += ROWS) {
        const float *part = left + row * size, *from = due ? next + (COLUMNS - due) * size : 0;
        int ahead = least(share, due);
        switch (least(ROWS, rows - row)) {
        case 1: block(1, part, right, size, out + row, from, ahead); break;
        case 2: block(2, part, right, size, out + row, from, ahead); break;
        case 3: block(3, part, right, size, out + row, from, ahead); break;
        default: block(ROWS, part, right, size, out + row, from, ahead);
        }
        due -= ahead;
    }
}

// output [rows, columns] = input [rows, size] times the transpose of weight [columns, size]. With few rows the time is
// that of reading the weight, so it is read once, in order, and ahead of its use.
void linear(const float *input, const float *weight, float *output, int64_t rows, int64_t columns, int64_t size,
            int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t first = 0; first < columns; first += COLUMNS) {
        const float *right[COLUMNS];
        for (int column = 0; column < COLUMNS; column++) right[column] = weight + least(first + column, columns - 1) * size;
        // With so little to compute, the processor's own prefetching keeps up.
        const float *next = rows > 2 ? weight + least(first + 2 * COLUMNS, columns - 1) * size : 0;
        float out[rows][COLUMNS];
        products(rows, input, right, size, out, next);
        for (int64_t row = 0; row < rows; row++) {
            float *to = output + row * columns + first;
            if (first + COLUMNS <= columns) memcpy(to, out[row], sizeof out[row]);
            else memcpy(to, out[row], (columns - first) * sizeof(float));
        }
    }
}

// e^x for x <= 0, as 2^n e^r with a Taylor series of e^r. It is 0 where e^x is too small for a normal float.
INLINE floats exp_lanes(floats x) {
    ints vanishes = x < -87.0f;
    x = (floats)((ints)x & ~vanishes);
    ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, ints);
    floats whole = __builtin_convertvector(n, floats);
    // ln 2 is in two parts, so that the first product is exact.
    floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r * r + r + 1.0f;
    return (floats)((ints)(series * (floats)((n + 127) << 23)) & ~vanishes);
}

// Turns one head's scores for some more keys into their shares, and rescales what the earlier keys gave.
INLINE void add_to_softmax(float *scores, int64_t count, float *highest, float *total, float *output, int64_t size) {
    float high = *highest;
#pragma omp simd reduction(max : high)
    for (int64_t key = 0; key < count; key++) high = scores[key] > high ? scores[key] : high;
    for (int64_t key = count; key < KEYS_AT_ONCE; key++) scores[key] = -INFINITY;
    floats sum = {0};
    for (int64_t key = 0; key < count; key += LANES) {
        floats shares = exp_lanes(load(scores + key) - high);
        *(floats *)(scores + key) = shares;
        sum += shares;
    }
    if (high > *highest) {
        float factor = expf(*highest - high);
        for (int64_t at = 0; at < size; at++) output[at] *= factor;
        *total *= factor;
        *highest = high;
    }
    *total += sum_lanes(sum);
}

// output += the sum of shares[key] * values[key]
INLINE void add_values(const float *shares, const float *const *values, int64_t count, float *output, int64_t size) {
    int64_t at = 0;
    for (; at + COLUMNS * LANES <= size; at += COLUMNS * LANES) {
        floats sums[COLUMNS] = {0};
        for (int64_t key = 0; key < count; key++) {
            UNROLL for (int part = 0; part < COLUMNS; part++) sums[part] += shares[key] * load(values[key] + at + part * LANES);
        }
        UNROLL for (int part = 0; part < COLUMNS; part++) *(floats *)(output + at + part * LANES) += sums[part];
    }
    for (int64_t key = 0; at < size && key < count; key++) {
        for (int64_t rest = at; rest < size; rest++) output[rest] += shares[key] * values[key][rest];
    }
}

INLINE void prefetch(const float *from, int64_t size) {
    for (int64_t at = 0; at < size; at += CACHE_LINE) __builtin_prefetch(from + at, 0, 2);
}

// See `PagedKernel` in paged.py. A `softcap` of 0 is none, and `sinks` may be null.
void paged_attention(const float *query, const float *keys, const float *values, const int32_t *table,
                     const int64_t *rows, const int64_t *firsts, const int64_t *positions, const float *sinks,
                     float *output, int64_t tokens, int64_t key_heads, int64_t group, int64_t size, int64_t value_size,
                     int64_t width, int64_t threads, float scale, float softcap) {
    // By key head first, so that the next token finds a shared prefix in the processor's cache.
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t key_head = 0; key_head < key_heads; key_head++) {
        for (int64_t token = 0; token < tokens; token++) {
            const int32_t *slots = table + rows[token] * width;
            const float *queries = query + (token * key_heads + key_head) * group * size;
            float *outputs = output + (token * key_heads + key_head) * group * value_size;
            float highest[group], total[group], scores[group][KEYS_AT_ONCE], out[group][COLUMNS];
            memset(outputs, 0, group * value_size * sizeof(float));
            for (int64_t head = 0; head < group; head++) {
                highest[head] = sinks ? sinks[key_head * group + head] : -INFINITY;
                total[head] = sinks ? 1 : 0;
            }
            int64_t last = positions[token];
            for (int64_t start = firsts[token]; start <= last; start += KEYS_AT_ONCE) {
                int64_t count = least(KEYS_AT_ONCE, last + 1 - start);
                const float *own_keys[KEYS_AT_ONCE], *own_values[KEYS_AT_ONCE];
                for (int64_t first = 0; first < count; first += COLUMNS) {
                    for (int64_t key = first; key < first + COLUMNS; key++) {
                        int64_t place = slots[least(start + key, last)] * key_heads + key_head;
                        int64_t later = slots[least(start + key + KEYS_AT_ONCE / 4, last)] * key_heads + key_head;
                        own_keys[key] = keys + place * size;
                        own_values[key] = values + place * value_size;
                        prefetch(own_values[key], value_size);
                        prefetch(keys + later * size, size);
                    }
                    products(group, queries, own_keys + first, size, out, 0);
                    for (int64_t head = 0; head < group; head++) {
                        for (int key = 0; key < COLUMNS; key++) scores[head][first + key] = out[head][key] * scale;
                    }
                }
                for (int64_t head = 0; head < group; head++) {
                    float *own = scores[head], *sum = outputs + head * value_size;
                    for (int64_t key = 0; softcap && key < count; key++) own[key] = tanhf(own[key] / softcap) * softcap;
                    add_to_softmax(own, count, highest + head, total + head, sum, value_size);
                    add_values(own, own_values, count, sum, value_size);
                }
            }
            for (int64_t head = 0; head < group; head++) {
                for (int64_t at = 0; at < value_size; at++) outputs[head * value_size + at] /= total[head];
            }
        }
    }
}

// A replay's small operations, for which torch's own take several times as long to start as to run.
enum { ADD, MULTIPLY, RSQRT, SILU, MEAN };

// Three outer axes, and the rows along the last. `right` has a row of the same size, or one number for it.
typedef struct {
    int64_t operation, size, right_step;
    int64_t outer[3], output[3], left[3], right[3];
} Layout;

INLINE floats silu_lanes(floats x) {
    floats small = exp_lanes((floats)((ints)x | INT32_MIN)), one = {0};
    ints negative = x < 0.0f;
    one += 1.0f;
    return x * (floats)(((ints)small & negative) | ((ints)one & ~negative)) / (one + small);
}

INLINE void on_row(const Layout *layout, float *restrict output, const float *left, const float *right) {
    int64_t size = layout->size, at = 0;
    floats sum = {0};
    switch (layout->operation) {
    case ADD:
        if (layout->right_step) for (; at < size; at++) output[at] = left[at] + right[at];
        else for (; at < size; at++) output[at] = left[at] + *right;
        break;
    case MULTIPLY:
        if (layout->right_step) for (; at < size; at++) output[at] = left[at] * right[at];
        else for (; at < size; at++) output[at] = left[at] * *right;
        break;
    case RSQRT:
        for (; at < size; at++) output[at] = 1.0f / sqrtf(left[at]);
        break;
    case SILU:
        for (; at + LANES <= size; at += LANES) *(floats *)(output + at) = silu_lanes(load(left + at));
        for (; at < size; at++) output[at] = left[at] / (1.0f + expf(-left[at]));
        break;
    case MEAN:
        for (; at + LANES <= size; at += LANES) sum += load(left + at);
        for (; at < size; at++) sum[0] += left[at];
        *output = sum_lanes(sum) / size;
    }
}

void small_operation(float *output, const float *left, const float *right, const Layout *layout) {
    const int64_t *to = layout->output, *one = layout->left, *other = layout->right;
    for (int64_t i = 0; i < layout->outer[0]; i++) {
        for (int64_t j = 0; j < layout->outer[1]; j++) {
            for (int64_t k = 0; k < layout->outer[2]; k++) {
                on_row(layout, output + i * to[0] + j * to[1] + k * to[2], left + i * one[0] + j * one[1] + k * one[2],
                       right + i * other[0] + j * other[1] + k * other[2]);
            }
        }
    }
}
