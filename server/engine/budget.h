/* budget: shares a step's prompt tokens among the prompts that are being prefilled. */
#pragma once
#include "server/engine/cache/cache_manager.h"

/* What the latest pass that was open to all prompts leaves to the next. {0} before the first. */
struct budget_turns {
    bool rounds_up;              /* Flips with each, to halve an odd number of pages fairly. */
    int32_t n_overtaking_tokens; /* Charged since then to passes of short prompts. */
};

/* Gives rows, and pages for them, to prefill segments that have none and come in order of urgency. Half of the budget
 * goes to the first segments, so that none starves, and the rest to those nearest their end. Equal shares would make
 * every prompt finish last. A pass gives its tokens only when it ends, so short prompts may get one to themselves.
 * Returns how many segments got rows, and moves them to the front. */
int32_t budget_share(struct segment *segments, int32_t n_segments, const struct engine_limits *limits,
                     struct budget_turns *turns, struct cache_manager *cache);
