/* The CUDA device's copies to and from the host. */
#pragma once
#include "kernels/device.h"

void cuda_upload(device *base, void *dst, const void *host_src, size_t size_bytes);
void cuda_download(device *base, void *host_dst, const void *src, size_t size_bytes);
