# What needs nothing newer than sm_80.
cuda_common_sources = [
  'common/attention/merge.cu',
  'common/attention/mma_prefill.cu',
  'common/attention/score_decode.cu',
  'common/attention/widen.cu',
  'common/draft.cu',
  'common/experts/layer.cu',
  'common/experts/permute.cu',
  'common/experts/router.cu',
  'common/gate.cu',
  'common/gemm/data_parallel.cu',
  'common/gemm/job.cu',
  'common/gemm/pack.cu',
  'common/gemm/split_k.cu',
  'common/history.cu',
  'common/gated_delta/gated_delta.cu',
  'common/gated_delta/gates.cu',
  'common/gated_delta/pages.cu',
  'common/gated_delta/step.cu',
  'common/indexer/append.cu',
  'common/indexer/attend.cu',
  'common/indexer/choose.cu',
  'common/indexer/indexer.cu',
  'common/indexer/score.cu',
  'common/linear/bdh.cu',
  'common/linear/chunked.cu',
  'common/linear/general.cu',
  'common/linear/heads.cu',
  'common/linear/quadratic.cu',
  'common/max_pooling.cu',
  'common/norm.cu',
  'common/prepare.cu',
  'common/soft_cap.cu',
  'common/streams.cu',
  'common/top_blocks.cu',
  'common/weights.cu',
  'runtime/device.cu',
  'runtime/offload.cu',
  'runtime/transfer.cu',
]

cuda_sm80_sources = [
  'sm80/attention.cu',
  'sm80/decode.cu',
  'sm80/delta_scan.cu',
  'sm80/groups.cu',
  'sm80/linear.cu',
  'sm80/sample.cu',
  'sm80/score_prefill.cu',
]

cuda_sm90_sources = [
  'sm90/attention/attention.cu',
  'sm90/attention/chosen_by_block.cu',
  'sm90/attention/chosen_by_query.cu',
  'sm90/attention/decode.cu',
  'sm90/attention/prefill.cu',
  'sm90/attention/score_prefill.cu',
  'sm90/experts/experts.cu',
  'sm90/experts/few_rows.cu',
  'sm90/experts/grouped.cu',
  'sm90/gated_delta/scan.cu',
  'sm90/gemm/data_parallel.cu',
  'sm90/gemm/four_bit.cu',
  'sm90/gemm/gemm.cu',
  'sm90/gemm/split_k.cu',
  'sm90/groups.cu',
  'sm90/linear/lightning.cu',
  'sm90/linear/linear.cu',
  'sm90/nsa/attend.cu',
  'sm90/nsa/choose.cu',
  'sm90/nsa/compress.cu',
  'sm90/nsa/splits.cu',
  'sm90/sample.cu',
]

# What the emulator builds.
cuda_sources = cuda_common_sources + cuda_sm80_sources + cuda_sm90_sources

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))

if nvcc.found()
  gpu_targets = get_option('gpu_targets')
  if 'all' in gpu_targets
    gpu_targets = ['sm_80', 'sm_89', 'sm_90a', 'sm_120', 'compute_80']
  endif

  # Every target but Hopper's is assembled from one PTX, so all those cards run the code that any of them has tested.
  portable_targets = []
  foreach target : gpu_targets
    portable_targets += target == 'sm_90a' ? [] : target
  endforeach
  has_sm80 = portable_targets.length() > 0
  has_sm90 = 'sm_90a' in gpu_targets
  assert(has_sm80 or has_sm90, 'gpu_targets is empty')
  sm80_code = has_sm80 ? ['-gencode=arch=compute_80,code=[@0@]'.format(','.join(portable_targets))] : []
  sm90_code = has_sm90 ? ['-gencode=arch=compute_90a,code=sm_90a'] : []

  # meson's own CUDA support would link every program with nvcc, and turn optimisation off in debug builds.
  nvcc_args = [
    '-std=c++17', '-O2', get_option('debug') ? '-lineinfo' : [], '-Xcompiler=-fPIC,-fno-strict-aliasing,-Wall,-Wextra',
    '-I' + meson.project_source_root(), has_sm80 ? [] : '-DWITHOUT_SM80', has_sm90 ? [] : '-DWITHOUT_SM90',
    get_option('werror') ? ['-Werror=all-warnings', '-Xcompiler=-Werror'] : [],
  ]
  compile_cuda = {}
  foreach folder, code : {'common': sm80_code + sm90_code, 'sm80': sm80_code, 'sm90': sm90_code}
    compile_cuda += {
      folder: generator(nvcc,
        arguments: [nvcc_args, code, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
        output: '@BASENAME@.o',
        depfile: folder + '-@BASENAME@.d', # The sets have files of one name, and meson drops their folders.
      ),
    }
  endforeach

  toolkit = run_command('toolkit.sh', nvcc, check: true).stdout().strip()
  cuda_runtime_dep = declare_dependency(
    dependencies: [
      cc.find_library('cudart_static', dirs: [toolkit / 'lib64', toolkit / 'lib'], static: true),
      cc.find_library('stdc++', static: true),
      cc.find_library('dl'), cc.find_library('rt'), libm, threads,
    ],
    link_args: '-static-libgcc',
  )
  here = meson.current_source_dir()
  cuda_kernels_lib = static_library('cuda_kernels',
    compile_cuda['common'].process(cuda_common_sources, preserve_path_from: here),
    has_sm80 ? compile_cuda['sm80'].process(cuda_sm80_sources, preserve_path_from: here) : [],
    has_sm90 ? compile_cuda['sm90'].process(cuda_sm90_sources, preserve_path_from: here) : [],
  )
else
  has_sm80 = false
  has_sm90 = false
  cuda_runtime_dep = declare_dependency()
  cuda_kernels_lib = static_library('cuda_absent', 'runtime/absent.c', dependencies: base_dep)
endif

cuda_kernels_dep = declare_dependency(link_with: cuda_kernels_lib, dependencies: [base_dep, cuda_runtime_dep])
