"""The user's cache: Kafka's jars and TensorRT engines."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("CALIBRANT_CACHE") or platformdirs.user_cache_dir("calibrant")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
