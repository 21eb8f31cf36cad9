#!/bin/sh
# make.sh TEMPLATE SKIMD: prints the man page, with the version and the flags that the program itself gives.
set -eu
template=$1 skimd=$(realpath "$2")
version=$("$skimd" --version)
help=$("$skimd" --help)

sed -e "s/@VERSION@/$version/" -e '/^@FLAGS@$/,$d' "$template"
printf '%s\n' "$help" | sed -n '/^  --/,$p' | sed -z 's/\n\n  --/\n  --/g' |
    sed -e 's/\\/\\e/g' -e 's/-/\\-/g' -e 's/^$/.PP/' \
        -e 's/^  \(\\-\\-[^ ]*\)\(.*\)/.TP\n\\fB\1\\fI\2\\fR/' -e 's/^        /\\\&/'
sed '1,/^@FLAGS@$/d' "$template"
