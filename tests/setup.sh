# shellcheck shell=bash
# What the test scripts share beyond deploy/setup.sh: Python and outside data. It moves to the source root.

# shellcheck source=deploy/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../deploy/setup.sh"
SKIMD_BUILD_DIR=$(realpath -m "${SKIMD_BUILD_DIR:-$root/build}")
export SKIMD_BUILD_DIR
cd "$root" || exit

if [[ -z ${SKIMD_TEST_DATA-} && -d ../shared/vectors ]]; then
    SKIMD_TEST_DATA=$(realpath ../shared)
    export SKIMD_TEST_DATA
fi

python=${SKIMD_PYTHON:-$root/.venv/bin/python}

# Brings .venv in line with tests/requirements.txt, unless SKIMD_PYTHON names another interpreter.
install_python_packages() (
    exec {lock}<tests/requirements.txt
    flock "$lock" # The linters may be running beside the tests.
    if [[ -n ${SKIMD_PYTHON-} ]] || cmp -s tests/requirements.txt .venv/requirements.txt; then
        return
    fi
    say "Installing tests/requirements.txt into .venv; with PyTorch that is about 6 GB."
    python3 -m venv .venv
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile -r tests/requirements.txt
    cp tests/requirements.txt .venv/
)

# meson already runs a test on each core, so a CPU device's threads would only spin for each other.
run_c_tests() { OMP_NUM_THREADS=1 meson test -C "$SKIMD_BUILD_DIR" --print-errorlogs "$@"; }

# configure_sanitized FOLDER SANITIZERS [option...]: -O1 with line numbers alone builds in a third of the default's
# time, and runs as fast under a sanitizer. The first finding ends the program.
configure_sanitized() {
    configure "$1" -Dcuda=disabled -Demulator=false -Db_sanitize="$2" -Doptimization=1 -Ddebug=false \
        -Dc_args="-g1 -fno-sanitize-recover=all ${CFLAGS-}" "${@:3}"
}

install_fuzzers() { install_packages clang-14 libclang-rt-14-dev libcmocka-dev; }

install_linters() { install_packages clang-format-14 clang-tidy-14 git jq libcmocka-dev python3-venv shellcheck; }
