# The installed library: skim.h and nothing else.
public_libskim = shared_library('skim', 'checks.c', 'device.c', 'gemm.c', 'nsa.c', 'pooling.c',
  link_with: [host_training, cuda_training],
  dependencies: kernels_dep,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libskim.map',
  link_depends: 'libskim.map',
  link_language: 'c',
  soversion: 1,
  install: true,
)
install_headers('skim.h')

# Given as flags, since meson would list what is linked into the library as if its users needed that too.
import('pkgconfig').generate(
  name: 'libskim',
  description: 'FP8 GEMM and sparse attention for NVIDIA Hopper and the CPU',
  libraries: ['-L${libdir}', '-lskim'],
)
