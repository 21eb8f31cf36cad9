base_dep = declare_dependency(
  link_with: static_library('base', 'buffer.c', 'error.c', 'log.c', 'text_file.c', include_directories: root),
  include_directories: root,
)
