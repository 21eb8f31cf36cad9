hub_dep = declare_dependency(
  link_with: static_library('hub', 'cache.c', 'hub.c', dependencies: json_file_dep),
  dependencies: json_file_dep,
)

# The sources of skimd-download. Without libcurl there is none, and skimd serves folders and cached models.
download_dep = declare_dependency(
  sources: files('download/client.c', 'download/main.c', 'download/progress.c'),
  dependencies: [hub_dep, dependency('gnutls')],
)
libcurl = dependency('libcurl', version: '>= 7.85', required: false)
