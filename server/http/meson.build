# Static, so that the binary runs where they are not installed. GnuTLS has no usable archive.
libuv = declare_dependency(
  dependencies: [cc.find_library('uv_a', static: true), threads, cc.find_library('dl')],
)
microhttpd = declare_dependency(
  dependencies: [cc.find_library('microhttpd', static: true), dependency('gnutls')],
)

http_deps = [proto_dep, text_dep, template_dep, engine_dep, libuv]
http_dep = declare_dependency(
  link_with: static_library('http',
    'http.c', 'job.c', 'listen.c', 'metrics.c', 'output.c', 'prompts.c', 'transport.c',
    dependencies: [http_deps, microhttpd],
  ),
  dependencies: http_deps,
)
