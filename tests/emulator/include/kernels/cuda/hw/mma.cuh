/* The host's kernels/cuda/hw/mma.cuh. */
#pragma once
#include "kernels/cuda/hw/launch.cuh"

void load_matrices(uint32_t (&pieces)[4], const void *shared);
void load_matrices_transposed(uint32_t (&pieces)[4], const void *shared);
void store_matrices(void *shared, const uint32_t (&pieces)[4]);
void mma_bf16(float *d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
