/* A build without nvcc opens no CUDA device. */
#include "kernels/training/ops.h"

const struct training_ops *cuda_training_ops(void)
{
    return NULL;
}
