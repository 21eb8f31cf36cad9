#include "backends/backend.h"

extern const struct backend dense_backend, infllm_v2_backend;

const struct backend *const backends[N_BACKENDS] = {
    [BACKEND_DENSE] = &dense_backend,
    [BACKEND_INFLLM_V2] = &infllm_v2_backend,
};
