subdir('cpu')
subdir('cuda')

kernels_dep = declare_dependency(dependencies: [cpu_kernels_dep, cuda_kernels_dep])

# The devices for ctypes. Everything else is reached through their tables.
libskim = shared_library('skim',
  link_whole: cpu_kernels,
  dependencies: kernels_dep,
  link_args: [
    '-Wl,--undefined=cuda_device_open',
    '-Wl,--version-script=' + meson.current_source_dir() / 'libskim.map',
  ],
  link_depends: 'libskim.map',
  link_language: 'c',
)
