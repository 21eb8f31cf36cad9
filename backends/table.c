#include "backends/backend.h"

extern const struct backend dense_backend, infllm_v2_backend, nsa_backend, linear_backend, bdh_backend,
    bdh_normalised_backend;

const struct backend *const backends[N_BACKENDS] = {
    [BACKEND_DENSE] = &dense_backend, [BACKEND_INFLLM_V2] = &infllm_v2_backend,
    [BACKEND_NSA] = &nsa_backend,     [BACKEND_LINEAR] = &linear_backend,
    [BACKEND_BDH] = &bdh_backend,     [BACKEND_BDH_NORMALISED] = &bdh_normalised_backend,
};
