pcre2 = dependency('libpcre2-8', static: true)
utf8proc = dependency('libutf8proc', static: true)

text_deps = [base_dep, jansson, pcre2, utf8proc]
text_dep = declare_dependency(
  link_with: static_library('text',
    'stop_matcher.c',
    dependencies: text_deps,
  ),
  dependencies: base_dep,
)

subdir('jinja')
