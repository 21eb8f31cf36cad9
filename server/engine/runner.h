/* runner: runs steps on the device, and owns the memory, events and graphs that this takes.
 * It decides nothing. Only the thread that has the device may use it. */
#pragma once
#include "server/engine/step.h"

struct runner;

/* The device memory that runner_new() takes besides the pool's pages. */
size_t runner_size_bytes(const struct model *model, const struct engine_limits *limits);

/* Reserves the model's memory too, and captures the graphs. The limits have no defaults left. */
int runner_new(struct runner **out, struct device *device, struct model *model,
               const struct engine_limits *limits, struct error *err);
void runner_free(struct runner *runner); /* Accepts NULL. */

/* The step to plan into next, or NULL when no more may be in flight. */
struct step *runner_next_step(struct runner *runner);

/* Queues that step. */
void runner_launch(struct runner *runner);

bool runner_is_busy(const struct runner *runner);

/* Waits for the oldest step in flight and gives it back, even on failure.
 * It holds, with its results, until the next step is planned. */
int runner_wait(struct runner *runner, const struct step **out, struct error *err);
