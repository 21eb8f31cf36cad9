backends_dep = declare_dependency(
  link_with: static_library('backends',
    'bdh.c', 'dense.c', 'infllm_v2.c', 'linear.c', 'nsa.c', 'table.c',
    dependencies: base_dep,
  ),
  dependencies: [base_dep, kernels_dep],
)
