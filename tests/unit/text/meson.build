# Driven by tests/e2e/test_tokenizer_oracle.py.
executable('tokenize_lines', 'tokenize_lines.c', dependencies: [text_dep, jansson])
