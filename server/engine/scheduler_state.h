/* The scheduler's state, which scheduler.c keeps and planner.c decides from. For those two and idle_prefill.c alone. */
#pragma once
#include "server/engine/budget.h"
#include "server/engine/cache/cache_manager.h"
#include "server/engine/scheduler.h"
#include "server/engine/slicer.h"
#include "server/engine/speculate/policy.h"

/* A prefill pass of which some layers are planned and others not. It counts in its requests' n_in_flight. */
struct suspended_pass {
    struct segment *segments; /* Room for max_num_seqs. */
    int32_t n_segments;       /* 0 if there is no such pass. */
    int32_t next_layer;
};

struct scheduler {
    struct engine_limits limits;
    struct cache_manager *cache;
    struct request_list waiting; /* By priority; then the preempted, and then in order of arrival. */
    struct request_list running; /* By priority, then admission. Finished ones stay while a step has them. */
    struct request_list updated; /* The requests that scheduler_poll() has yet to report. */
    struct request_list queued_masks;
    int32_t n_filling_masks;
    struct request_list answers; /* Released requests that are to be prefilled when idle, the oldest first. */
    struct request *idle_prefill; /* The one of them that is waiting or running instead, or NULL. */
    int32_t n_answers;
    int32_t n_unfinished;
    uint64_t n_planned_steps;
    int32_t n_steps_in_flight; /* Draws count too. */
    struct budget_turns budget_turns;
    struct guess_policy guess_policy;
    struct slicer slicer;
    struct suspended_pass suspended;
    int64_t completed_ns; /* When the latest step was. */
    struct engine_stats stats;
    int32_t slots[]; /* The slots from index stats.n_running on are free. */
};

void scheduler_enqueue(struct scheduler *scheduler, struct request *request);

/* Moves a running request to its place for this priority. */
void scheduler_set_priority(struct scheduler *scheduler, struct request *request, int64_t priority);

/* Gives a slot and pages to a waiting request that cache_manager_admit() has just let in. */
void scheduler_start_request(struct scheduler *scheduler, struct request *request, int64_t now_ns);

/* Takes the slot and the pages back from a request that no step has, and queues it ahead of its equals. */
void scheduler_preempt(struct scheduler *scheduler, struct request *request);

/* Frees a released request that nothing uses any more, or keeps it to prefill its answer when idle. */
void scheduler_dispose(struct scheduler *scheduler, struct request *request);

/* Makes the idle prefill, if there is one, give way. Its finished pages stay cached, and it goes on later. */
void scheduler_pause_idle_prefill(struct scheduler *scheduler);
