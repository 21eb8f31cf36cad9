subdir('cpu')
subdir('cuda')

kernels_dep = declare_dependency(dependencies: [cpu_kernels_dep, cuda_kernels_dep])
