/* host: how much of the machine this process may use, a container's limits included. */
#pragma once
#include <stddef.h>

/* OMP_NUM_THREADS if it is set, or else the CPUs that the affinity mask and the cgroup's quota allow. */
int host_n_threads(void);

void host_memory(size_t *free_bytes, size_t *total_bytes);
