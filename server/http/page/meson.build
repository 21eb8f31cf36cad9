page_files = custom_target(
  input: [
    'answer.js', 'chat.js', 'client.js', 'dom.js', 'grid.js', 'icon.svg', 'index.html', 'inspector.js',
    'reading.js', 'style.css',
  ],
  output: 'page_files.inc',
  command: [find_program('embed.sh'), '@INPUT@'],
  capture: true,
)

page_dep = declare_dependency(link_with: static_library('page', 'page.c', page_files, dependencies: base_dep))
