# Tests of server/text/grammar.
