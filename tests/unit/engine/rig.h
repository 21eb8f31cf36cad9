/* rig: an engine on a tiny model with random weights, and a client for it. Failures fail the test. */
#pragma once
#include <semaphore.h>

#include "server/engine/engine.h"
#include "server/model/model.h"

enum { RIG_VOCAB_SIZE = 300, RIG_MAX_LEN = 512, RIG_MAX_TOP = 3 };

struct rig {
    struct device *device;
    struct model *model;
    struct engine *engine;
    sem_t woken;
};

/* Arrays are by position in the sequence, and zero where nothing was reported. */
struct answer {
    int32_t n_tokens; /* With the prompt. */
    enum finish_reason finish;
    int32_t tokens[RIG_MAX_LEN];
    float logprobs[RIG_MAX_LEN];
    struct top_logprob top[RIG_MAX_LEN][RIG_MAX_TOP];
};

struct job {
    struct request_params params;
    uint64_t topic; /* Prompts on one topic share their tokens. */

    struct request *request; /* NULL once it is released. */
    struct answer answer;
    struct request_update last_update; /* Its pointers do not hold. */
    char error[128];
};

enum rig_model { RIG_DENSE, RIG_SPARSE, RIG_HYBRID, RIG_BDH, RIG_NSA };

/* Takes over the device. Sparse attention starts at position 256. */
struct rig *rig_open(struct device *device, enum rig_model model);
void rig_close(struct rig *rig);

int rig_try_start(struct rig *rig, struct engine_limits limits,
                  struct error *err); /* Stops the last engine. */
void rig_start(struct rig *rig, struct engine_limits limits);

int rig_try_submit(struct rig *rig, struct job *jobs, int32_t n_jobs, struct error *err);
void rig_submit(struct rig *rig, struct job *jobs, int32_t n_jobs);
void rig_cancel(struct rig *rig, struct job *job);
void rig_await_token(struct rig *rig, const struct job *job);
void rig_await_end(struct rig *rig, const struct job *jobs, int32_t n_jobs);
void rig_run(struct rig *rig, struct job *jobs, int32_t n_jobs);

/* Waits until the engine holds no request, and checks that it then holds no page. */
struct engine_stats rig_await_idle(struct rig *rig);

/* The job's answer from the model alone, with no engine: one pass for the prompt, then one for each token. */
struct answer rig_reference(struct rig *rig, const struct job *job);
