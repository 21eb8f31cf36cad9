#include "tests/kernels/reference.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/numeric.h"

float decode(enum dtype type, const void *codes, size_t i)
{
    return type == DTYPE_BF16   ? bf16_to_float(((const uint16_t *)codes)[i])
           : type == DTYPE_F16  ? f16_to_float(((const uint16_t *)codes)[i])
           : type == DTYPE_E3M4 ? e3m4_to_float(((const uint8_t *)codes)[i])
           : type == DTYPE_FP8  ? fp8_to_float(((const uint8_t *)codes)[i])
                                : ((const float *)codes)[i];
}

void encode(enum dtype type, void *codes, size_t i, float value)
{
    if (type == DTYPE_F32)
        ((float *)codes)[i] = value;
    else if (type == DTYPE_E3M4)
        ((uint8_t *)codes)[i] = e3m4_from_float(value);
    else if (type == DTYPE_FP8)
        ((uint8_t *)codes)[i] = fp8_from_float(value);
    else
        ((uint16_t *)codes)[i] = type == DTYPE_BF16 ? bf16_from_float(value) : f16_from_float(value);
}

double matrix_at(const struct matrix *w, int32_t row, int32_t column)
{
    double value = decode(w->type, w->codes, (size_t)row * w->k + column);
    if (w->scales)
        value *= w->scales[row / FP8_BLOCK * CEIL_DIV(w->k, FP8_BLOCK) + column / FP8_BLOCK];
    return w->row_scales ? value * w->row_scales[row] : value;
}

struct expected reference_dot(const float *x, const double *y, int32_t n, double precision)
{
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < n; i++) {
        const double term = x[i] * y[i];
        sum += term;
        squares += term * term;
    }
    return (struct expected){sum, precision * (sqrt(squares) + fabs(sum) / 2)};
}

struct expected reference_glu(struct glu glu, struct expected gate, struct expected up)
{
    const double steepest = 1.13;
    double g = gate.value, u = up.value, activated = g / (1 + exp(-g));
    if (glu.kind == GLU_GELU) {
        activated = g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
    } else if (glu.kind == GLU_CLAMPED) {
        g = fmin(g, glu.limit);
        u = fmax(fmin(u, glu.limit), -glu.limit) + 1;
        activated = g / (1 + exp(-1.702 * g));
    }
    const double slack = steepest * gate.slack + 1e-5 * fabs(activated);
    return (struct expected){activated * u, slack * (fabs(u) + up.slack) + fabs(activated) * up.slack};
}

void reference_rms_norm(double *x, const float *weight, int32_t n, double eps, double scale)
{
    double squares = 0;
    for (int32_t i = 0; i < n; i++)
        squares += x[i] * x[i];
    for (int32_t i = 0; i < n; i++)
        x[i] *= scale * (weight ? weight[i] : 1) / sqrt(squares / n + eps);
}

void reference_rope(double *x, const float *inv_freq, int32_t head_dim, int32_t position, double scale)
{
    for (int32_t i = 0, half = head_dim / 2; i < half; i++) {
        const double angle = (float)position * inv_freq[i], first = x[i], second = x[i + half];
        x[i] = scale * (first * cos(angle) - second * sin(angle));
        x[i + half] = scale * (second * cos(angle) + first * sin(angle));
    }
}

void reference_cached(float *out, const double *x, int32_t head_dim, enum kv_format format)
{
    float largest = FP8_MIN_AMAX;
    for (int32_t d = 0; d < head_dim; d++) {
        out[d] = bf16_to_float(bf16_from_float(x[d]));
        largest = fmaxf(largest, fabsf(out[d]));
    }
    for (int32_t d = 0; format == KV_FP8 && d < head_dim; d++)
        out[d] = e3m4_to_float(e3m4_from_float(out[d] * (E3M4_MAX / largest))) * (largest / E3M4_MAX);
}

int32_t count_windows(int32_t n_tokens, int32_t stride)
{
    return MAX(n_tokens / stride - 1, 0);
}

void reference_windows(float *windows, const struct head_history *head, int32_t stride)
{
    for (int32_t j = 0; j < count_windows(head->n_tokens, stride); j++) {
        for (int32_t d = 0; d < head->head_dim; d++) {
            float sum = 0; /* The contract fixes this sum's precision and order. */
            for (int32_t token = j * stride; token < (j + 2) * stride; token++)
                sum += head->keys[token * head->head_dim + d];
            windows[j * head->head_dim + d] = bf16_to_float(bf16_from_float(sum / (2 * stride)));
        }
    }
}

static double logit(const float *q, const float *keys, int32_t index, int32_t head_dim)
{
    double sum = 0;
    for (int32_t d = 0; d < head_dim; d++)
        sum += (double)q[d] * keys[index * head_dim + d];
    return sum / sqrt(head_dim);
}

/* The tests keep logits within +-350, so fp64 needs no running maximum. */
double reference_log_normaliser(const float *q, const struct head_history *head, int32_t position)
{
    double sum = 0;
    for (int32_t j = 0; j < count_windows(position + 1, PAGE_TOKENS); j++)
        sum += exp(logit(q, head->coarse, j, head->head_dim));
    return log(sum);
}

double reference_block_score(const float *q, const double *log_normalisers, int32_t group,
                             const struct head_history *head, int32_t block)
{
    double best = 0;
    for (int32_t j = MAX(FINE_PER_PAGE * block - 1, 0); j < FINE_PER_PAGE * (block + 1); j++) {
        double sum = 0;
        for (int32_t h = 0; h < group; h++)
            sum += exp(logit(q + h * head->head_dim, head->fine, j, head->head_dim) - log_normalisers[h]);
        best = fmax(best, sum);
    }
    return best;
}

void reference_top_blocks(int32_t *chosen, const uint16_t *scores, const struct sparsity *sparsity,
                          int32_t position)
{
    const int32_t end = position / PAGE_TOKENS - sparsity->local_blocks;
    for (int32_t block = sparsity->init_blocks; block < end; block++) {
        int32_t n_better = 0;
        for (int32_t other = sparsity->init_blocks; other < end && n_better < sparsity->n_chosen; other++) {
            const float ours = bf16_to_float(scores[block]), theirs = bf16_to_float(scores[other]);
            n_better += theirs > ours || (theirs == ours && other < block);
        }
        if (n_better < sparsity->n_chosen)
            *chosen++ = block;
    }
}

static bool sees_block(int32_t block, int32_t position, const struct sparsity *sparsity,
                       const int32_t *chosen)
{
    if (!chosen || block < sparsity->init_blocks || block >= position / PAGE_TOKENS - sparsity->local_blocks)
        return true;
    for (int32_t i = 0; i < sparsity->n_chosen; i++)
        if (chosen[i] == block)
            return true;
    return false;
}

void reference_attend(struct expected *out, const float *q, const struct head_history *head, int32_t position,
                      int32_t window, double sink, const struct sparsity *sparsity, const int32_t *chosen)
{
    enum { N_PARTS = 8 };
    double parts[N_PARTS][MAX_TESTED_HEAD_DIM] = {0}, squares[MAX_TESTED_HEAD_DIM] = {0}, total = exp(sink);
    for (int32_t block = 0; block <= position / PAGE_TOKENS; block++) {
        if (!sees_block(block, position, sparsity, chosen))
            continue;
        double *sums = parts[block * N_PARTS / (position / PAGE_TOKENS + 1)];
        for (int32_t token = block * PAGE_TOKENS; token < MIN((block + 1) * PAGE_TOKENS, position + 1);
             token++) {
            if (window && token <= position - window)
                continue;
            const double weight = exp(logit(q, head->keys, token, head->head_dim));
            total += weight;
            for (int32_t d = 0; d < head->head_dim; d++) {
                const double term = weight * head->values[token * head->head_dim + d];
                sums[d] += term;
                squares[d] += term * term;
            }
        }
    }
    /* Tensor cores round each weight to bf16, and partial results may be kept in it too. Where values are the keys
     * before RoPE, a part's terms agree and the parts cancel, so the parts' rounding is the larger. */
    for (int32_t d = 0; d < head->head_dim; d++) {
        double sum = 0, part_squares = 0;
        for (int32_t i = 0; i < N_PARTS; i++) {
            sum += parts[i][d];
            part_squares += parts[i][d] * parts[i][d];
        }
        const double slack = 0x1p-6 * sqrt(fmax(squares[d], part_squares)) + 0x1p-8 * fabs(sum);
        out[d] = (struct expected){sum / total, slack / total + 1e-6};
    }
}

double reference_max_pool(const struct max_pooling_params *p, const uint16_t *score, int32_t n_windows,
                          int32_t position, int32_t block)
{
    const int32_t own_block = position / p->block_size, ratio = p->block_size / p->kernel_stride;
    if (block < p->init_blocks || (own_block - p->local_blocks <= block && block <= own_block))
        return INFINITY;
    double best = -INFINITY;
    for (int32_t j = ratio * block - 1; j < ratio * block + ratio; j++)
        if (j >= 0 && j < n_windows && j < p->max_k)
            best = fmax(best, decode(p->type, score, j));
    return best;
}

static int compare_ranked(const void *first, const void *second)
{
    const struct ranked_token *a = first, *b = second;
    return a->logit > b->logit ? -1 : a->logit < b->logit ? 1 : a->token - b->token;
}

void reference_rank(struct ranked_token *ranked, const float *logits, const uint32_t *counts,
                    int32_t n_tokens, const struct sample_row *rule)
{
    for (int32_t token = 0; token < n_tokens; token++)
        ranked[token].logit = logits[token];
    for (int32_t i = 0; i < rule->n_biases; i++)
        ranked[rule->biases[i].token].logit += rule->biases[i].bias;
    for (int32_t token = 0; token < n_tokens; token++) {
        double logit = ranked[token].logit;
        if (counts && counts[token])
            logit = logit > 0 ? logit / rule->repetition_penalty : logit * rule->repetition_penalty;
        if (counts && counts[token] & ~TOKEN_IN_PROMPT)
            logit -=
                (double)rule->frequency_penalty * (counts[token] & ~TOKEN_IN_PROMPT) + rule->presence_penalty;
        bool is_allowed = !rule->mask || rule->mask[token / 32] & 1u << token % 32;
        ranked[token] = (struct ranked_token){is_allowed ? logit : -INFINITY, token};
    }
    qsort(ranked, n_tokens, sizeof *ranked, compare_ranked);
}

static int32_t with_ties(const struct ranked_token *ranked, int32_t n_tokens, int32_t n)
{
    while (n < n_tokens && ranked[n].logit == ranked[n - 1].logit)
        n++;
    return n;
}

static double odds(const struct ranked_token *ranked, int32_t i, const struct sample_row *rule)
{
    return exp((ranked[i].logit - ranked[0].logit) / rule->temperature);
}

int32_t reference_survivors(const struct ranked_token *ranked, int32_t n_tokens,
                            const struct sample_row *rule, double margin)
{
    if (rule->temperature < MIN_TEMPERATURE)
        return 1;
    int32_t n = rule->top_k > 0 ? with_ties(ranked, n_tokens, MIN(rule->top_k, n_tokens)) : n_tokens;
    if (rule->top_p < 1) {
        double total = 0, mass = odds(ranked, 0, rule);
        for (int32_t i = 0; i < n; i++)
            total += odds(ranked, i, rule);
        int32_t n_needed = 1;
        while (n_needed < n && mass < rule->top_p * (1 + margin) * total)
            mass += odds(ranked, n_needed++, rule);
        n = with_ties(ranked, n, n_needed);
    }
    while (n > 1 && odds(ranked, n - 1, rule) < fmin(rule->min_p * (1 - margin), 1))
        n--;
    return n;
}

double reference_log_sum_exp(const float *logits, int32_t n_tokens)
{
    double max = -INFINITY, sum = 0;
    for (int32_t i = 0; i < n_tokens; i++)
        max = fmax(max, logits[i]);
    for (int32_t i = 0; i < n_tokens; i++)
        sum += exp(logits[i] - max);
    return max + log(sum);
}
