model_deps = [base_dep, backends_dep, jansson, libm, threads]

model_dep = declare_dependency(
  link_with: static_library('model',
    'bdh.c', 'config.c', 'fields.c', 'files.c', 'forward.c', 'model.c', 'nsa_config.c', 'rope.c',
    'safetensors.c', 'transfer.c', 'weights.c',
    dependencies: model_deps,
  ),
  dependencies: model_deps,
)
