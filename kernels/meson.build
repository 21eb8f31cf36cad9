subdir('cpu')
subdir('cuda')
subdir('training')

kernels_dep = declare_dependency(dependencies: [cpu_kernels_dep, cuda_kernels_dep])

subdir('public')

# Never installed, and free to change: for the tests' ctypes, the devices' tables and the module for training.
libskim = shared_library('skim',
  link_whole: [cpu_kernels, host_training],
  link_with: cuda_training,
  dependencies: kernels_dep,
  link_args: [
    '-Wl,--undefined=cuda_device_open',
    '-Wl,--version-script=' + meson.current_source_dir() / 'libskim.map',
  ],
  link_depends: 'libskim.map',
  link_language: 'c',
)
