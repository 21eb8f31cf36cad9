# Static, so that the binary runs where they are not installed. GnuTLS has no usable archive.
uv_archive = cc.find_library('uv_a', static: true, required: false)
if not uv_archive.found()
  uv_archive = cc.find_library('uv', static: true) # Its name in later releases.
endif
libuv = declare_dependency(dependencies: [uv_archive, threads, cc.find_library('dl')])
microhttpd = declare_dependency(
  dependencies: [cc.find_library('microhttpd', static: true), dependency('gnutls')],
)

subdir('page')

http_deps = [page_dep, proto_dep, text_dep, answer_dep, grammar_dep, engine_dep, libuv]
http_dep = declare_dependency(
  link_with: static_library('http',
    'access.c', 'block_map.c', 'constraint.c', 'http.c', 'job.c', 'listen.c', 'metrics.c', 'output.c',
    'prompts.c', 'rules.c', 'submit.c', 'transport.c',
    dependencies: [http_deps, microhttpd],
  ),
  dependencies: http_deps,
)
