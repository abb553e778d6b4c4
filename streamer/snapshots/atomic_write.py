"""Writes a file so that it is either complete or absent, even after a crash or a power failure."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(path: Path, temporary_path: Path) -> Iterator[IO[bytes]]:
    """Yields a file at `temporary_path`, which is renamed to `path` once it is on disk. Only its owner can read it."""
    try:
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)  # This makes the rename durable.
    finally:
        os.close(directory_descriptor)
