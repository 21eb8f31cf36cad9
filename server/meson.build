server_deps = [http_dep, hub_dep, model_dep, kernels_dep, libm]
server_dep = declare_dependency(
  link_with: static_library('server',
    'flags.c', 'lifecycle.c', 'linear_bench.c', 'loader.c', 'options.c', 'probe.c', 'spelling.c', 'supervisor.c',
    'vllm_flags.c',
    dependencies: server_deps,
  ),
  dependencies: server_deps,
)
server_main = files('main.c')
