/* snapshots: saved copies of a model's recurrent state, found by the key of the page at whose end they were
 * taken. A state cannot be rewound, so cached pages are of use only up to one of these.
 * It deals in numbers only; the model owns the memory behind them. One thread at a time. */
#pragma once
#include "server/engine/cache/tiered_pool.h"

struct snapshots;

/* n_step_tokens is the most prompt tokens in a step. NULL when out of memory. */
struct snapshots *snapshots_new(int32_t n_snapshots, int32_t n_step_tokens, const struct host_shape *host);
void snapshots_free(struct snapshots *snapshots); /* Accepts NULL. */

/* For looking snapshots up, forgetting them and moving them. */
struct tiered_pool *snapshots_pool(struct snapshots *snapshots);

/* Makes a starting request hold the snapshot at the end of its cached prefix, if it has one. */
void snapshots_start(struct snapshots *snapshots, struct request *request);

/* The first position after this one at which the prompt is worth a snapshot, or INT32_MAX. */
int32_t snapshots_next_stop(const struct snapshots *snapshots, const struct request *request,
                            int32_t position);

/* The snapshot that is to save the state after the prefill chunk from `position` to `end`, or NO_SNAPSHOT. */
int32_t snapshots_take(struct snapshots *snapshots, struct request *request, int32_t position, int32_t end);

/* Caches and gives back the request's snapshots up to this position, which its completed steps have reached. */
void snapshots_publish(struct snapshots *snapshots, struct request *request, int32_t position);

/* Gives back all that a request holds, and caches the state at which an unfinished prefill has stopped. */
void snapshots_release(struct snapshots *snapshots, struct request *request);

/* For tests: the running requests account for every user. */
bool snapshots_are_consistent(const struct snapshots *snapshots, const struct request_list *running);
