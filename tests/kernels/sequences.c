#include "tests/kernels/sequences.h"

#include <math.h>

#include "tests/kernels/reference.h"

int32_t count_sequences(const struct sequences *all)
{
    int32_t n = 0;
    while (n < MAX_SEQUENCES && all->prompts[n] > 0)
        n++;
    return n;
}

int32_t first_token(const struct sequences *all, int32_t seq)
{
    int32_t n = 0;
    for (int32_t s = 0; s < seq; s++)
        n += all->prompts[s] + all->n_decoded;
    return n;
}

static int32_t pages_per_slot(const struct sequences *all)
{
    int32_t longest = 0;
    for (int32_t s = 0; s < MAX_SEQUENCES; s++)
        longest = MAX(longest, all->prompts[s] + all->n_decoded);
    return CEIL_DIV(longest, PAGE_TOKENS);
}

int32_t count_pages(const struct sequences *all)
{
    return MAX_SEQUENCES * pages_per_slot(all);
}

struct feeder {
    const struct sequences *all;
    const int32_t *slots, *page_table;
    int32_t n_fed[MAX_SEQUENCES];
    batch_visitor *visit;
    void *context;
};

static const int32_t *upload(const int32_t *values, int32_t n)
{
    return to_device("batch", values, n * sizeof *values);
}

/* False if none of the sequences from `first` to `end` has rows of this kind left. */
static bool feed_batch(struct feeder *f, enum row_kind kind, int32_t first, int32_t end, int32_t max_rows)
{
    const size_t mark = memory_mark();
    const int32_t n_tokens = first_token(f->all, end);
    int32_t *tokens = HOST_ARRAY(int32_t, 3 * n_tokens), *positions = tokens + n_tokens;
    int32_t *row_slots = positions + n_tokens;
    int32_t cu_seqlens[MAX_SEQUENCES + 1] = {0}, cache_lens[MAX_SEQUENCES], slots[MAX_SEQUENCES];
    struct batch batch = {
        .kind = kind, .page_table = f->page_table, .page_table_stride = pages_per_slot(f->all)};
    for (int32_t s = first; s < end; s++) {
        const int32_t n_left =
            f->all->prompts[s] + (kind == ROWS_DECODE ? f->all->n_decoded : 0) - f->n_fed[s];
        if (n_left == 0)
            continue;
        cache_lens[batch.n_seqs] = f->n_fed[s];
        slots[batch.n_seqs] = f->slots[s];
        for (int32_t i = 0; i < MIN(n_left, max_rows); i++, batch.n_rows++) {
            tokens[batch.n_rows] = first_token(f->all, s) + f->n_fed[s];
            positions[batch.n_rows] = f->n_fed[s]++;
            row_slots[batch.n_rows] = f->slots[s];
        }
        cu_seqlens[++batch.n_seqs] = batch.n_rows;
        batch.max_len = MAX(batch.max_len, f->n_fed[s]);
    }
    if (batch.n_rows > 0) {
        batch.cu_seqlens = upload(cu_seqlens, batch.n_seqs + 1);
        batch.cache_lens = upload(cache_lens, batch.n_seqs);
        batch.slots = upload(slots, batch.n_seqs);
        batch.positions = upload(positions, batch.n_rows);
        batch.row_slots = upload(row_slots, batch.n_rows);
        f->visit(f->context, &batch, tokens);
    }
    memory_release(mark);
    return batch.n_rows > 0;
}

void feed(const struct sequences *all, bool together, int32_t chunk_rows, batch_visitor *visit, void *context)
{
    struct feeder f = {
        .all = all,
        .slots = random_permutation(MAX_SEQUENCES),
        .page_table = upload(random_permutation(count_pages(all)), count_pages(all)),
        .visit = visit,
        .context = context,
    };
    const int32_t n = count_sequences(all), step = together ? n : 1;
    for (int32_t first = 0; first < n; first += step) {
        while (feed_batch(&f, ROWS_PREFILL, first, first + step, chunk_rows))
            continue;
        while (feed_batch(&f, ROWS_DECODE, first, first + step, 1))
            continue;
    }
}

void *gather_rows(const float *table, int32_t width, enum dtype type, const int32_t *tokens, int32_t n_rows)
{
    const size_t size_bytes = (size_t)n_rows * width * dtype_size_bytes(type);
    void *codes = host_new(size_bytes);
    for (size_t row = 0; row < (size_t)n_rows; row++)
        for (int32_t i = 0; i < width; i++)
            encode(type, codes, row * width + i, table[(size_t)tokens[row] * width + i]);
    return to_device("rows", codes, size_bytes);
}

void scatter_rows(float *table, int32_t width, enum dtype type, const int32_t *tokens, int32_t n_rows,
                  const void *rows)
{
    const void *codes = from_device(rows, (size_t)n_rows * width * dtype_size_bytes(type));
    for (size_t row = 0; row < (size_t)n_rows; row++) {
        for (int32_t i = 0; i < width; i++) {
            const float x = table[(size_t)tokens[row] * width + i] = decode(type, codes, row * width + i);
            CHECK(isfinite(x), "out[%d][%d] is %g", tokens[row], i, x);
        }
    }
}

float *normal_values(size_t n, float deviation, enum dtype type)
{
    const uint64_t stream = random_bits();
    float *values = HOST_ARRAY(float, n), code;
    for (size_t i = 0; i < n; i++) {
        encode(type, &code, 0, deviation * normal_at(stream, (int64_t)i));
        values[i] = decode(type, &code, 0);
    }
    return values;
}
