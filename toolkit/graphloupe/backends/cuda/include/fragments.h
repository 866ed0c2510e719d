// Matrix products within one warp, between 16 rows in its registers and a tile in shared memory.
//
// The rows lie as the tensor cores want them. Of every 8 columns, a thread holds the two from
// 2 * (lane % 4) on, in the rows lane / 4 and lane / 4 + 8. So the four threads of a quad share two
// rows. Half types use the tensor cores from sm_80 on. All else uses fused multiply-adds on the
// same layout, so one algorithm serves every dtype.
#pragma once
#include "prelude.h"

#define GL_UNROLLED(i, count) _Pragma("unroll") for (unsigned i = 0; i < (count); i++)

#if __CUDA_ARCH__ >= 800
GL_FN uint32_t gl_shared_address(const void* pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Four 8 by 8 matrices of halves. Each lane gives the address of one of their 32 rows.
GL_FN void gl_load_matrices(uint32_t (&to)[4], const uint16_t* row, bool transposed) {
#define GL_LDMATRIX(how)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                   \
                 : "r"(gl_shared_address(row))                                          \
                 : "memory")
    if (transposed) GL_LDMATRIX(".trans");
    else GL_LDMATRIX("");
}

// c[16, 8] += a[16, 16] * b[16, 8]. Each word of a and b holds two halves.
GL_FN void gl_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bfloat16) {
#define GL_MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "  \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (bfloat16) GL_MMA("bf16");
    else GL_MMA("f16");
}

GL_FN uint32_t gl_pack(float low, float high, bool bfloat16) {
    uint32_t both;
    if (bfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// Start to copy 16 bytes into shared memory. They are there after gl_finish_copies.
template <class T>
GL_FN void gl_start_copy(T* to, const T* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(gl_shared_address(to)), "l"(from)
                 : "memory");
}
GL_FN void gl_finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
// The simulator supplies gl_load_matrices and gl_mma. An older card is never asked for them.
__device__ void gl_load_matrices(uint32_t (&to)[4], const uint16_t* row, bool transposed);
__device__ void gl_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                       bool bfloat16);

GL_FN uint32_t gl_pack(float low, float high, bool bfloat16) {
    return bfloat16 ? gl_to_bfloat16(low) | (uint32_t)gl_to_bfloat16(high) << 16
                    : gl_to_float16(low) | (uint32_t)gl_to_float16(high) << 16;
}

template <class T>
GL_FN void gl_start_copy(T* to, const T* from) {
    gl_write(to, gl_read<16 / sizeof(T)>(from));
}
GL_FN void gl_finish_copies() {}
#endif

GL_FN float gl_fused(float a, float b, float c) { return fmaf(a, b, c); }
GL_FN double gl_fused(double a, double b, double c) { return fma(a, b, c); }

template <class N>
constexpr bool gl_is_bfloat16 = false;
template <>
constexpr bool gl_is_bfloat16<gl_number_bfloat16> = true;

// A matrix in global memory, whose rows are contiguous.
template <class T>
struct gl_rows {
    T* data;
    int64_t step;
    unsigned count, width;
    bool aligned;  // Whether each row starts and ends on a multiple of 16 bytes.
};

// Some rows of a matrix, in shared memory. Whatever lies outside the matrix is 0.
template <class T, unsigned ROWS, unsigned WIDTH>
struct alignas(16) gl_shared_tile {
    static constexpr unsigned PIECE = 16 / sizeof(T), PIECES = WIDTH / PIECE;
    T at[ROWS][WIDTH + PIECE];  // The gap keeps a column's elements in different banks.

    // All THREADS threads of the block call this. Then gl_finish_copies, and a barrier.
    template <unsigned THREADS>
    __device__ __forceinline__ void fetch(gl_rows<const T> from, unsigned first) {
        GL_UNROLLED(turn, (ROWS * PIECES + THREADS - 1) / THREADS) {
            const unsigned piece = turn * THREADS + threadIdx.x;
            const unsigned row = piece / PIECES, column = piece % PIECES * PIECE;
            if (row >= ROWS) continue;
            const bool real = first + row < from.count;
            const int64_t start = (int64_t)(first + row) * from.step + column;
            if (from.aligned && real && column < from.width) {
                gl_start_copy(&at[row][column], from.data + start);
                continue;
            }
            gl_vector<T, PIECE> elements;
            GL_UNROLLED(lane, PIECE) {
                const bool inside = !from.aligned && real && column + lane < from.width;
                elements.lane[lane] = inside ? from.data[start + lane] : 0;
            }
            gl_write(&at[row][column], elements);
        }
    }
};

// Where element e of a thread's group n lies among its warp's 16 rows.
GL_FN unsigned gl_fragment_row(unsigned e) { return threadIdx.x % 32 / 4 + e / 2 * 8; }
GL_FN unsigned gl_fragment_column(unsigned n, unsigned e) {
    return n * 8 + threadIdx.x % 4 * 2 + e % 2;
}

#define GL_EACH_ELEMENT(n, e, WIDTH) GL_UNROLLED(n, (WIDTH) / 8) GL_UNROLLED(e, 4)

// A warp's 16 rows.
template <class Real, unsigned WIDTH>
struct gl_fragment {
    Real at[WIDTH / 8][4];
};

template <class N, unsigned WIDTH>
GL_FN auto gl_load_fragment(gl_rows<const typename N::stored> from, unsigned first) {
    gl_fragment<decltype(N::load(0)), WIDTH> loaded;
    GL_EACH_ELEMENT(n, e, WIDTH) {
        const unsigned row = first + gl_fragment_row(e), column = gl_fragment_column(n, e);
        const bool inside = row < from.count && column < from.width;
        loaded.at[n][e] = inside ? N::load(from.data[(int64_t)row * from.step + column]) : 0;
    }
    return loaded;
}

// Nothing is stored if `to` has no data.
template <class N, class Real, unsigned WIDTH>
GL_FN void gl_store_fragment(gl_rows<typename N::stored> to, unsigned first,
                             const gl_fragment<Real, WIDTH>& values) {
    if (!to.data) return;
    GL_UNROLLED(n, WIDTH / 8) GL_UNROLLED(half, 2) {
        const unsigned row = first + gl_fragment_row(2 * half), column = gl_fragment_column(n, 0);
        if (row >= to.count || column >= to.width) continue;
        const gl_vector<typename N::stored, 2> pair = {
            {N::store(values.at[n][2 * half]), N::store(values.at[n][2 * half + 1])}};
        typename N::stored* place = to.data + ((int64_t)row * to.step + column);
        if (to.aligned) {
            gl_write(place, pair);
        } else {
            place[0] = pair.lane[0];
            if (column + 1 < to.width) place[1] = pair.lane[1];
        }
    }
}

// The left operand of products. `sum += it * tile`, or `it * transpose(tile)` if ACROSS.
template <class N, unsigned WIDTH, bool TENSOR_CORES>
struct gl_factor {
    typedef decltype(N::load(0)) Real;
    gl_fragment<Real, WIDTH> own;

    __device__ __forceinline__ gl_factor(const gl_fragment<Real, WIDTH>& values) : own(values) {}

    template <bool ACROSS, unsigned COLUMNS, class Tile>
    __device__ __forceinline__ void times(const Tile& tile, gl_fragment<Real, COLUMNS>& sum) const {
        const unsigned quad = threadIdx.x % 32 / 4 * 4;
        GL_UNROLLED(group, WIDTH / 8) {
#pragma unroll 1
            for (unsigned holder = 0; holder < 4; holder++) {
                Real left[4];
                GL_UNROLLED(e, 4)
                    left[e] = __shfl_sync(GL_WHOLE_WARP, own.at[group][e], quad + holder);
                GL_EACH_ELEMENT(n, e, COLUMNS) GL_UNROLLED(odd, 2) {
                    const unsigned term = group * 8 + holder * 2 + odd;
                    const unsigned column = gl_fragment_column(n, e);
                    const Real right =
                        N::load(ACROSS ? tile.at[column][term] : tile.at[term][column]);
                    sum.at[n][e] = gl_fused(left[e / 2 * 2 + odd], right, sum.at[n][e]);
                }
            }
        }
    }
};

// On the tensor cores, the operand is first rounded to the half type N.
template <class N, unsigned WIDTH>
struct gl_factor<N, WIDTH, true> {
    uint32_t own[WIDTH / 16][4];

    __device__ __forceinline__ gl_factor(const gl_fragment<float, WIDTH>& values) {
        GL_UNROLLED(k, WIDTH / 16) GL_UNROLLED(word, 4) {
            const float(&group)[4] = values.at[2 * k + word / 2];
            own[k][word] = gl_pack(group[word % 2 * 2], group[word % 2 * 2 + 1], gl_is_bfloat16<N>);
        }
    }

    template <bool ACROSS, unsigned COLUMNS, class Tile>
    __device__ __forceinline__ void times(const Tile& tile,
                                          gl_fragment<float, COLUMNS>& sum) const {
        const unsigned lane = threadIdx.x % 32;
        GL_UNROLLED(k, WIDTH / 16) GL_UNROLLED(n, COLUMNS / 16) {
            const uint16_t* row =
                ACROSS ? &tile.at[16 * n + lane / 16 * 8 + lane % 8][16 * k + lane / 8 % 2 * 8]
                       : &tile.at[16 * k + lane % 16][16 * n + lane / 16 * 8];
            uint32_t right[4];
            gl_load_matrices(right, row, !ACROSS);
            gl_mma(sum.at[2 * n], own[k], right[0], right[1], gl_is_bfloat16<N>);
            gl_mma(sum.at[2 * n + 1], own[k], right[2], right[3], gl_is_bfloat16<N>);
        }
    }
};
