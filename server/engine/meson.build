engine_deps = [base_dep, model_dep, threads, dependency('gnutls')]

engine_dep = declare_dependency(
  link_with: static_library('engine',
    'engine.c', 'packer.c', 'page_pool.c', 'prefix_cache.c', 'request.c', 'runner.c', 'scheduler.c', 'sizing.c',
    'snapshots.c',
    dependencies: engine_deps,
  ),
  dependencies: engine_deps,
)
