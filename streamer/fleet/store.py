"""The storage that a fleet shares: a folder, or an object store. Every failure of it is a StoreError."""

import io
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from streamer.errors import StreamerError
from streamer.snapshots.atomic_write import atomic_write

_BLOCK_BYTES = 2**18  # A worker reads only parts of a file, so it must not read far ahead.


class StoreError(StreamerError):
    """The store cannot be used for now."""


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self.name = re.sub(r"//[^/]*@", "//", url).rstrip("/")  # without any password
        try:
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
            self._is_local = isinstance(self._files, LocalFileSystem)
            if self._is_local:
                self.url = self.name = self._root
                Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)
        except (ImportError, ValueError, OSError) as error:
            raise StreamerError(f"cannot use fleet_dir {self.name}: {error}") from None

    def files(self) -> list[str]:
        """Returns their names in order."""
        with self.explained(), suppress(FileNotFoundError):  # An object store has no empty folders.
            return sorted(path.rpartition("/")[2] for path in self._files.ls(self._root, detail=False))
        return []

    def open(self, name: str) -> IO[bytes]:
        with self.explained(name):
            return io.BufferedReader(_Reader(self, self._files.open(self._path(name), block_size=_BLOCK_BYTES)))

    def write(self, name: str, content: IO[bytes]) -> None:
        """The file gets its name only once it is whole."""
        path = self._path(name)
        with self.explained(name):
            remote: Any = None if self._is_local else self._files.open(path, "wb", autocommit=False)
            try:
                with remote or atomic_write(Path(path), Path(f"{path}.partial")) as file:
                    shutil.copyfileobj(content, file)
                if remote:
                    remote.commit()
            except BaseException:
                with suppress(Exception):  # The parts of an unfinished upload are in no listing, but hold users' ids.
                    remote.discard()
                raise

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self.explained(name), suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

    @contextmanager
    def explained(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # The library of each object store has its own kinds of error.
            cause = f"{name} is not there" if name and isinstance(error, FileNotFoundError) else str(error)
            raise StoreError(f"cannot use fleet_dir {self.name}: {cause or type(error).__name__}") from error

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class _Reader(io.RawIOBase):
    """Without it, a store that goes away in the middle of a file would look like damage to that file."""

    def __init__(self, store: Store, file: Any) -> None:
        self._store, self._file = store, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._store.explained():
            return int(self._file.readinto(buffer))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def close(self) -> None:
        self._file.close()
        super().close()
