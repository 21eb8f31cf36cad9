"""Where the Python tests find the source tree and the binaries under test."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("SKIMD_BUILD_DIR", ROOT / "build")).resolve()
