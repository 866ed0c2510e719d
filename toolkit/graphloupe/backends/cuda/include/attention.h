// Attention and its gradients, with the scores held only in registers.
//
// A block owns 64 rows, 16 for each warp, and streams the other side past them a tile at a time.
// The forward pass and the gradient of q own queries; the gradients of k and v own keys. So every
// result has one owner, and nothing is added atomically.
//
// Tiles that `causal` masks are skipped, but only in a head whose operands are all finite: the
// decomposition would multiply a NaN or Inf there by 0, and that NaN must not be hidden.
#pragma once
#include "fragments.h"

#define GL_ATTENTION_THREADS 128
#define GL_OWNED_ROWS 64

template <class T>
GL_FN T gl_max_or_nan(T a, T b) {
    return a > b || a != a ? a : b;
}
#if __CUDA_ARCH__ >= 800
GL_FN float gl_max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

template <class T>
GL_FN T gl_sum_of_quad(T x) {
    return gl_reduce_team(x, 1, 4, [](T a, T b) { return a + b; });
}

// A mask for one head, as [query, key]. With no data, it keeps everything.
template <class T>
struct gl_mask {
    const T* data;
    int64_t down, across;
};

// N is the number type, and M the stored type of the mask: uint8_t for bool. D and DV are the
// features of k and v, rounded up to 16. STEP is the rows of a tile.
template <class N, class M, unsigned D, unsigned DV, unsigned STEP, bool MASKED, bool CAUSAL,
          bool TENSOR_CORES>
struct gl_attention {
    typedef typename N::stored T;
    typedef decltype(N::load(0)) Real;
    typedef gl_rows<const T> In;
    typedef gl_rows<T> Out;
    static constexpr bool HALF = sizeof(T) == 2;

    In q, k, v;
    gl_mask<M> mask;
    Real scale;
    const uint8_t* troubled;  // For each of the head's `chunks`, whether it holds a NaN or Inf.
    unsigned chunks;

#define GL_METHOD __device__ __forceinline__

    // A half type's weights keep 11 bits at most, so the quicker exp2 does for them.
    static GL_METHOD Real exponential(Real x) {
        if constexpr (HALF) return exp2f(x * 1.44269504f);
        else if constexpr (sizeof(T) == 4) return expf(x);
        else return exp(x);
    }

    static GL_METHOD Real rounded(Real x) { return N::load(N::store(x)); }

    GL_METHOD bool may_skip() const {
        if (!CAUSAL) return false;
        unsigned found = 0;
        for (unsigned chunk = threadIdx.x % 32; chunk < chunks; chunk += 32)
            found |= troubled[chunk];
        return !gl_reduce_team(found, 1, 32, [](unsigned a, unsigned b) { return a | b; });
    }

    GL_METHOD bool exists(unsigned query, unsigned key) const {
        return query < q.count && key < k.count;
    }

    GL_METHOD M mask_at(unsigned query, unsigned key) const {
        return mask.data[(int64_t)query * mask.down + (int64_t)key * mask.across];
    }

    GL_METHOD bool keeps(unsigned query, unsigned key) const {
        if (!exists(query, key) || (CAUSAL && key > query)) return false;
        return !MASKED || sizeof(M) > 1 || mask_at(query, key) != 0;
    }

    GL_METHOD Real masked(Real score, unsigned query, unsigned key) const {
        if (!keeps(query, key)) return -INFINITY;
        return MASKED && sizeof(M) > 1 ? score + mask_at(query, key) : score;
    }

    // Whether no score of these queries and keys needs `masked`.
    GL_METHOD bool is_plain(unsigned query, unsigned queries, unsigned key, unsigned keys) const {
        const bool whole = exists(query + queries - 1, key + keys - 1);
        return !MASKED && whole && (!CAUSAL || key + keys - 1 <= query);
    }

    // `rows` gets each query's largest score, and its sum of exponentials.
    GL_METHOD void forward(unsigned chunk, Out out, Real* rows) const {
        __shared__ gl_shared_tile<T, STEP, D> keys[2];
        __shared__ gl_shared_tile<T, STEP, DV> values[2];
        const auto fetch = [&](unsigned key) {
            keys[key / STEP % 2].template fetch<GL_ATTENTION_THREADS>(k, key);
            values[key / STEP % 2].template fetch<GL_ATTENTION_THREADS>(v, key);
        };
        fetch(0);
        const unsigned first = chunk * GL_OWNED_ROWS + threadIdx.x / 32 * 16;
        const unsigned reach = (chunk + 1) * GL_OWNED_ROWS;
        const unsigned stop = may_skip() && reach < k.count ? reach : k.count;
        const gl_factor<N, D, TENSOR_CORES> queries(gl_load_fragment<N, D>(q, first));
        gl_fragment<Real, DV> result = {};
        Real largest[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};

        for (unsigned key = 0; key < stop; key += STEP) {
            gl_finish_copies();
            __syncthreads();
            if (key + STEP < stop) fetch(key + STEP);
            gl_fragment<Real, STEP> scores = {};
            queries.template times<true>(keys[key / STEP % 2], scores);
            GL_EACH_ELEMENT(n, e, STEP) scores.at[n][e] *= scale;
            if (!is_plain(first, 16, key, STEP)) {
                GL_EACH_ELEMENT(n, e, STEP) {
                    scores.at[n][e] = masked(scores.at[n][e], first + gl_fragment_row(e),
                                             key + gl_fragment_column(n, e));
                }
            }
            Real shift[2] = {largest[0], largest[1]}, shrink[2];
            GL_EACH_ELEMENT(n, e, STEP) shift[e / 2] = gl_max_or_nan(shift[e / 2], scores.at[n][e]);
            GL_UNROLLED(row, 2) {
                const Real now = gl_reduce_team(shift[row], 1, 4,
                                                [](Real a, Real b) { return gl_max_or_nan(a, b); });
                shift[row] = now == -INFINITY ? 0 : now;  // A later tile may still keep a key.
                shrink[row] = exponential(largest[row] - shift[row]);
                largest[row] = now;
                total[row] *= shrink[row];
            }
            GL_EACH_ELEMENT(n, e, STEP) {
                const Real weight = exponential(scores.at[n][e] - shift[e / 2]);
                total[e / 2] += weight;
                scores.at[n][e] = TENSOR_CORES ? weight : rounded(weight);
            }
            GL_EACH_ELEMENT(n, e, DV) result.at[n][e] *= shrink[e / 2];
            const gl_factor<N, STEP, TENSOR_CORES> weights(scores);
            weights.template times<false>(values[key / STEP % 2], result);
        }

        GL_UNROLLED(row, 2) {
            // A row with no key gets NaN, as softmax gives it.
            total[row] = gl_sum_of_quad(total[row]) + (largest[row] - largest[row]);
            const unsigned query = first + gl_fragment_row(2 * row);
            if (rows && query < q.count && threadIdx.x % 4 == 0) {
                rows[2 * (uint64_t)query] = largest[row];
                rows[2 * (uint64_t)query + 1] = total[row];
            }
        }
        GL_EACH_ELEMENT(n, e, DV) result.at[n][e] /= total[e / 2];
        gl_store_fragment<N>(out, first, result);
    }

    // With KEYS, the gradients of k and v; without, that of q. `summaries` is gl_summarise's.
    template <bool KEYS>
    GL_METHOD void backward(unsigned chunk, In g, const Real* summaries, Out of_q_or_k,
                            Out of_v) const {
        __shared__ gl_shared_tile<T, STEP, D> others[2];
        __shared__ gl_shared_tile<T, STEP, DV> partners[2];
        __shared__ gl_shared_tile<Real, KEYS ? STEP : 1, 4> notes[2];
        const gl_rows<const Real> all_notes = {summaries, 4, q.count, 4, true};
        const auto fetch = [&](unsigned other) {
            const unsigned side = other / STEP % 2;
            others[side].template fetch<GL_ATTENTION_THREADS>(KEYS ? q : k, other);
            partners[side].template fetch<GL_ATTENTION_THREADS>(KEYS ? g : v, other);
            if (KEYS) notes[side].template fetch<GL_ATTENTION_THREADS>(all_notes, other);
        };
        const bool skips = may_skip();
        const unsigned first = chunk * GL_OWNED_ROWS + threadIdx.x / 32 * 16;
        const unsigned reach = (chunk + 1) * GL_OWNED_ROWS;
        const unsigned start = KEYS && skips ? chunk * GL_OWNED_ROWS : 0;
        const unsigned stop = KEYS ? q.count : skips && reach < k.count ? reach : k.count;
        if (start < stop) fetch(start);
        const gl_factor<N, D, TENSOR_CORES> own(gl_load_fragment<N, D>(KEYS ? k : q, first));
        const gl_factor<N, DV, TENSOR_CORES> partner(gl_load_fragment<N, DV>(KEYS ? v : g, first));
        gl_vector<Real, 4> own_notes[2] = {};
        GL_UNROLLED(row, 2) {
            const unsigned query = first + gl_fragment_row(2 * row);
            if (!KEYS && query < q.count)
                own_notes[row] = gl_read<4>(summaries + 4 * (uint64_t)query);
        }
        gl_fragment<Real, D> gradient = {};
        gl_fragment<Real, DV> gradient_of_v = {};

        for (unsigned other = start; other < stop; other += STEP) {
            gl_finish_copies();
            __syncthreads();
            if (other + STEP < stop) fetch(other + STEP);
            const unsigned side = other / STEP % 2;
            gl_fragment<Real, STEP> weights = {}, slopes = {};
            own.template times<true>(others[side], weights);
            partner.template times<true>(partners[side], slopes);
            const auto differentiate = [&](bool plain) {
                GL_EACH_ELEMENT(n, e, STEP) {
                    const unsigned row = first + gl_fragment_row(e),
                                   column = gl_fragment_column(n, e);
                    const unsigned query = KEYS ? other + column : row;
                    const unsigned key = KEYS ? row : other + column;
                    const auto note = KEYS ? gl_read<4>(notes[side].at[column]) : own_notes[e / 2];
                    const Real score = weights.at[n][e] * scale;
                    const Real shifted = (plain ? score : masked(score, query, key)) - note.lane[0];
                    const Real weight = exponential(shifted) * note.lane[1];
                    const Real of_weight = rounded(slopes.at[n][e]);
                    const Real slope = weight * (of_weight - note.lane[2]) * scale;
                    // A masked weight whose gradient is not finite still spoils its query's.
                    const Real dropped = KEYS ? 0 : of_weight - of_weight;
                    const Real kept = plain || exists(query, key) ? weight : 0;
                    weights.at[n][e] = TENSOR_CORES ? kept : rounded(kept);
                    slopes.at[n][e] = plain || keeps(query, key) ? slope : dropped;
                }
            };
            if (KEYS ? is_plain(other, STEP, first, 16) : is_plain(first, 16, other, STEP)) {
                differentiate(true);
            } else {
                differentiate(false);
            }
            // The slopes of the scores would underflow in float16, so there they stay wide.
            const gl_factor<N, STEP, TENSOR_CORES && gl_is_bfloat16<N>> of_scores(slopes);
            of_scores.template times<false>(others[side], gradient);
            if (KEYS) {
                const gl_factor<N, STEP, TENSOR_CORES> of_values(weights);
                of_values.template times<false>(partners[side], gradient_of_v);
            }
        }
        gl_store_fragment<N>(of_q_or_k, first, gradient);
        if (KEYS) gl_store_fragment<N>(of_v, first, gradient_of_v);
    }
};

// The kernels that come first look at one chunk of rows each, with two threads to a row.

GL_FN unsigned gl_inspected_row(unsigned chunk) { return chunk * GL_OWNED_ROWS + threadIdx.x / 2; }

// This thread's share of the sum of a * b along its row. It is NaN or Inf if any term is.
template <class N, class T>
GL_FN auto gl_half_of_dot(gl_rows<const T> a, gl_rows<const T> b, unsigned row) {
    constexpr unsigned PIECE = 16 / sizeof(T);
    decltype(N::load(0)) sum = 0;
    if (row >= a.count) return sum;
    const T *left = a.data + (int64_t)row * a.step, *right = b.data + (int64_t)row * b.step;
    for (unsigned first = threadIdx.x % 2 * PIECE; first < a.width; first += 2 * PIECE) {
        gl_vector<T, PIECE> x = {}, y = {};
        if (a.aligned && b.aligned) {
            x = gl_read<PIECE>(left + first), y = gl_read<PIECE>(right + first);
        } else {
            for (unsigned lane = 0; lane < PIECE && first + lane < a.width; lane++) {
                x.lane[lane] = left[first + lane], y.lane[lane] = right[first + lane];
            }
        }
        GL_UNROLLED(lane, PIECE) sum = gl_fused(N::load(x.lane[lane]), N::load(y.lane[lane]), sum);
    }
    return sum;
}

// Whether a row holds a NaN or Inf, or is so long that its product with another could overflow N.
template <class N, class T>
GL_FN bool gl_is_troubled(gl_rows<const T> matrix, unsigned chunk) {
    return !isfinite(
        N::load(N::store(2 * gl_half_of_dot<N>(matrix, matrix, gl_inspected_row(chunk)))));
}

// Four numbers for each query: its largest score, 1 over its sum of exponentials, the sum of
// g * out, and a gap. It gives whether those are troubled.
template <class N, class T, class Real>
GL_FN bool gl_summarise(gl_rows<const T> g, gl_rows<const T> out, gl_rows<const Real> rows,
                        unsigned chunk, Real* summaries) {
    const unsigned query = gl_inspected_row(chunk);
    const Real dot = gl_reduce_team(gl_half_of_dot<N>(g, out, query), 1, 2,
                                    [](Real a, Real b) { return a + b; });
    if (query >= g.count || threadIdx.x % 2) return false;
    const Real* row = rows.data + (int64_t)query * rows.step;
    gl_write(summaries + 4 * (uint64_t)query, gl_vector<Real, 4>{{row[0], 1 / row[1], dot, 0}});
    return !isfinite(row[1]) || !isfinite(dot);
}

GL_FN void gl_note_trouble(uint8_t* flag, bool own) {
    const unsigned any = gl_reduce_team((unsigned)own, 1, GL_ATTENTION_THREADS,
                                        [](unsigned a, unsigned b) { return a | b; });
    if (threadIdx.x == 0) *flag = any;
}
