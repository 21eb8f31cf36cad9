page_files = custom_target(
  input: ['index.html'],
  output: 'page_files.inc',
  command: [find_program('embed.sh'), '@INPUT@'],
  capture: true,
)

page_dep = declare_dependency(link_with: static_library('page', 'page.c', page_files, dependencies: base_dep))
