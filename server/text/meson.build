pcre2 = dependency('libpcre2-8', static: true)
utf8proc = dependency('libutf8proc', static: true)

text_deps = [json_file_dep, pcre2, utf8proc]
text_dep = declare_dependency(
  link_with: static_library('text',
    'added_tokens.c', 'alphabet.c', 'bpe.c', 'component.c', 'detokenizer.c', 'normalizer.c', 'pattern.c',
    'pre_tokenizer.c', 'stop_matcher.c', 'token_table.c', 'tokenizer.c',
    dependencies: text_deps,
  ),
  dependencies: base_dep,
)

subdir('jinja')
subdir('answer')
subdir('grammar')
