#!/usr/bin/env bash
# Runs the tests that use threads under ThreadSanitizer, on the CPU: the engine's, and the daemon's over HTTP.
set -euo pipefail
# shellcheck source=tests/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

install_packages libcmocka-dev python3-venv
install_python_packages
export SKIMD_BUILD_DIR=$root/build-tsan SKIMD_TEST_DEVICE=cpu TSAN_OPTIONS=halt_on_error=1
configure_sanitized "$SKIMD_BUILD_DIR" thread
ninja -C "$SKIMD_BUILD_DIR" skimd tests/e2e/skimd-faulty tests/unit/engine/test_{engine,masks,answers}
"$SKIMD_BUILD_DIR"/tests/unit/engine/test_engine
"$SKIMD_BUILD_DIR"/tests/unit/engine/test_masks
"$SKIMD_BUILD_DIR"/tests/unit/engine/test_answers hybrid from_the_host_tier
"$python" -m pytest -m 'not unsanitized' -k 'not does_not_read' tests/e2e/test_{http,isolation,lifecycle,load,reuse}.py
