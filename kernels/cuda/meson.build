cuda_kernels_dep = declare_dependency(
  link_with: static_library('cuda_absent', 'absent.c', dependencies: base_dep),
  dependencies: base_dep,
)
