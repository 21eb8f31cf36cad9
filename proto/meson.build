proto_dep = declare_dependency(
  link_with: static_library('proto',
    'api_error.c', 'json_read.c', 'json_write.c', 'messages.c', 'reader.c', 'reply.c', 'request.c',
    dependencies: [base_dep, jansson, libm, utf8proc],
  ),
  dependencies: [base_dep, jansson],
)
