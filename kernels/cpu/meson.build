cpu_kernels_dep = base_dep
