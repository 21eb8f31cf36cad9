backends_dep = declare_dependency(
  link_with: static_library('backends', 'dense.c', 'infllm_v2.c', 'nsa.c', 'table.c', dependencies: base_dep),
  dependencies: [base_dep, kernels_dep],
)
