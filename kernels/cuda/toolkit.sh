#!/bin/sh
# toolkit.sh NVCC: prints the folder of the CUDA toolkit that NVCC belongs to.
# NVCC is often a script somewhere else that runs the real one, so only the compiler itself can tell.
set -eu

programs=$("$1" --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ _HERE_=//p')
if [ -z "$programs" ]; then
    echo "'$1 --dryrun' does not say where the CUDA toolkit is. Put the toolkit's own bin folder first in PATH." >&2
    exit 1
fi
realpath "$programs/.."
