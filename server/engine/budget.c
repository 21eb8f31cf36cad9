#include "server/engine/budget.h"

#include <stdlib.h>

struct budget {
    int32_t n_tokens, n_marked_prompts;
    const struct snapshots *snapshots;
};

static int32_t n_prompt_left(const struct chunk *chunk)
{
    return chunk->request->n_prompt - chunk_end(chunk);
}

/* Lengthens the chunks in turn, each to the end of its prompt, to its next snapshot or to the last page
 * boundary in reach. */
static void spend(struct budget *budget, struct chunk *chunks, int32_t n_chunks)
{
    for (struct chunk *chunk = chunks; chunk < chunks + n_chunks; chunk++) {
        int32_t n_rows = n_prompt_left(chunk);
        if (budget->snapshots) {
            int32_t stop = snapshots_next_stop(budget->snapshots, chunk->request, chunk->position);
            n_rows = MIN(n_rows, stop - chunk_end(chunk));
        }
        if (n_rows > budget->n_tokens)
            n_rows = budget->n_tokens / PAGE_TOKENS * PAGE_TOKENS;
        bool starts = n_rows > 0 && chunk->n_rows == 0 && chunk->request->n_mapped_pages == 0;
        if (starts && request_marks_prompt(chunk->request)) {
            if (budget->n_marked_prompts == 0)
                continue;
            budget->n_marked_prompts--;
        }
        chunk->n_rows += n_rows;
        budget->n_tokens -= n_rows;
    }
}

static int compare_prompt_left(const void *a, const void *b)
{
    return n_prompt_left(a) - n_prompt_left(b);
}

int32_t budget_share(struct chunk *chunks, int32_t n_chunks, int32_t n_tokens, bool rounds_up,
                     const struct snapshots *snapshots)
{
    int32_t half = (n_tokens / PAGE_TOKENS + rounds_up) / 2 * PAGE_TOKENS;
    struct budget budget = {half, MAX_MARKED_PROMPTS, snapshots};
    spend(&budget, chunks, n_chunks);
    qsort(chunks, (size_t)n_chunks, sizeof(*chunks), compare_prompt_left);
    budget.n_tokens += n_tokens - half;
    spend(&budget, chunks, n_chunks);

    int32_t n_kept = 0;
    for (int32_t i = 0; i < n_chunks; i++)
        if (chunks[i].n_rows > 0)
            chunks[n_kept++] = chunks[i];
    return n_kept;
}
