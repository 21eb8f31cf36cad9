template_dep = declare_dependency(
  link_with: static_library('template',
    '../chat_template.c', 'builtins.c', 'context.c', 'eval.c', 'filters.c', 'format.c', 'lexer.c', 'methods.c',
    'operators.c', 'parser.c', 'predicates.c', 'print.c', 'str.c', 'value.c',
    dependencies: [base_dep, jansson, libm, utf8proc],
  ),
  dependencies: [base_dep, jansson],
)
