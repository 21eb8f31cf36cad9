test('base', executable('test_base', 'test_base.c', dependencies: [base_dep, cmocka]), suite: 'unit')

subdir('model')
subdir('engine')
subdir('text')
subdir('template')
subdir('hub')
subdir('proto')
subdir('http')
