"""Prints the folder of the real model, which it downloads if need be."""

from pathlib import Path

from huggingface_hub import snapshot_download

from tests.paths import REAL_MODEL

if __name__ == "__main__":
    files = [
        "config.json",
        "generation_config.json",
        "*.safetensors*",
        "token*.json",
        "special*.json",
        "*.jinja",
    ]
    print(REAL_MODEL if Path(REAL_MODEL).is_dir() else snapshot_download(REAL_MODEL, allow_patterns=files))
