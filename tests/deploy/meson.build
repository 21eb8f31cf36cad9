test('libskim',
  executable('test_libskim', 'test_libskim.c',
    link_with: public_libskim,
    include_directories: root,
    dependencies: [cmocka, libm],
  ),
  suite: 'unit',
)
