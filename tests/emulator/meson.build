# The fibers' context switch is written for x86-64.
if get_option('emulator') and host_machine.cpu_family() == 'x86_64' and add_languages('cpp', native: false)
  emulator_dep = declare_dependency(
    include_directories: [include_directories('include'), root],
    compile_args: ['-fno-strict-aliasing', '-Wno-unknown-pragmas'],
    dependencies: threads,
  )

  # meson picks a compiler by suffix, so each .cu file is included by a one-line .cpp file.
  emulated_sources = []
  foreach source : cuda_sources
    emulated_sources += configure_file(
      input: 'as_cpp.in',
      output: source.underscorify() + '.cpp',
      configuration: {'source': 'kernels/cuda' / source},
    )
  endforeach

  emulated_cuda_dep = declare_dependency(
    link_with: static_library('emulated_cuda',
      'copy.cpp', 'runtime.cpp', 'scheduler.cpp', 'sync.cpp', 'tensor_cores.cpp', emulated_sources,
      dependencies: emulator_dep,
      override_options: 'optimization=2',
      pic: false,
    ),
    dependencies: [base_dep, threads],
  )

  foreach name : ['primitives']
    source = configure_file(
      input: 'as_cpp.in',
      output: 'test_@0@_cu.cpp'.format(name),
      configuration: {'source': 'tests/emulator/test_@0@.cu'.format(name)},
    )
    program = executable('test_' + name, source, dependencies: [emulator_dep, emulated_cuda_dep, cmocka])
    test(name, program, suite: 'emulator')
  endforeach
endif

if nvcc.found()
  program = executable('test_primitives_gpu', compile_cuda.process('test_primitives.cu'),
    dependencies: [cuda_kernels_dep, cmocka],
    link_language: 'c',
  )
  test('primitives_gpu', program, suite: 'gpu')
endif
