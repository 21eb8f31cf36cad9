foreach name : ['log', 'metrics', 'options']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [server_dep, cmocka]), suite: 'unit')
endforeach
