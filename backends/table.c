#include "backends/backend.h"

extern const struct backend dense_backend, infllm_v2_backend, nsa_backend;

const struct backend *const backends[N_BACKENDS] = {
    [BACKEND_DENSE] = &dense_backend,
    [BACKEND_INFLLM_V2] = &infllm_v2_backend,
    [BACKEND_NSA] = &nsa_backend,
};
