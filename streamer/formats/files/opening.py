"""Finds and opens input files. The format and the compression are detected from magic bytes, not from the name."""

import codecs
import glob
import io
import lzma
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import webencodings

from streamer.columnar.columns import Array
from streamer.errors import UnreadableFileError
from streamer.formats.errors import RowError
from streamer.formats.files.table_directories import filter_live_files
from streamer.messages import Suggestion

ENCODING_SUGGESTION = (
    t"Name the file's encoding, as in {Suggestion('encoding', 'cp1252')} or {Suggestion('encoding', 'utf-16-le')}"
)
_MAGIC_BYTES = 8
_PARQUET_MAGIC = b"PAR1"
_XZ_MAGIC = b"\xfd7zXZ"
_ARROW_CODECS_BY_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_UNSUPPORTED_FORMATS_BY_MAGIC = {
    b"PK\3\4": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"Obj\1": "an Avro container",
    b"ARROW1": "an Arrow file",
}


class Chunk(NamedTuple):
    """Consecutive rows of a file. Row numbers start at 1."""

    rows: Any  # A sequence of parsed JSON values, or an Arrow RecordBatch.
    row_numbers: Array
    row_errors: list[tuple[int, RowError]]  # The number and the error of each row that could not be parsed.
    progress: float  # The fraction of the file that has been read.


def find_files(pattern: str, temp_directory: Path) -> list[Path]:
    """Returns the files that `pattern` names: a file, a directory, a glob, or `-` for standard input.

    A pipe is copied into `temp_directory`, because it may be read twice.
    """
    path = Path("/dev/stdin" if pattern == "-" else pattern).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [file for match in matches for file in (_list_data_files(match) if match.is_dir() else [match])]
    if files != [path]:
        files = filter_live_files(files)
    if not files:
        raise UnreadableFileError(f"there is no file at {pattern}")
    return [file if file.is_file() else _copy_pipe(file, temp_directory) for file in files]


def _list_data_files(directory: Path) -> list[Path]:
    """Returns all files under `directory`, except hidden files and markers such as _SUCCESS."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return [file for file in files if not any(part[0] in "._" for part in file.relative_to(directory).parts)]


def _copy_pipe(pipe: Path, temp_directory: Path) -> Path:
    copy_path = Path(tempfile.mkdtemp(dir=temp_directory), pipe.name)
    with translate_io_errors(pipe), pipe.open("rb") as source, copy_path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy_path


@contextmanager
def translate_io_errors(path: Path) -> Iterator[None]:
    """Raises UnreadableFileError for an I/O, decompression or decoding error in reading `path`."""
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise UnreadableFileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeError as error:
        raise UnreadableFileError(t"cannot read {path}: {error}. {ENCODING_SUGGESTION}") from None


class OpenFile:
    """An input file whose `content` is a binary stream, decompressed if necessary."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path = path
        self._file = file
        self.content = _open_decompressed(file)
        self._first_bytes: bytes = self.content.peek(_MAGIC_BYTES)
        for magic, description in _UNSUPPORTED_FORMATS_BY_MAGIC.items():
            if self._first_bytes.startswith(magic):
                raise UnreadableFileError(f"{path} is {description}: save it as CSV, TSV, Parquet, JSON or JSON Lines")

    @property
    def is_compressed(self) -> bool:
        return self.content is not self._file

    @property
    def is_parquet(self) -> bool:
        return self._first_bytes.startswith(_PARQUET_MAGIC)

    @property
    def progress(self) -> float:
        """The fraction of the file that has been read."""
        return self._file.tell() / max(os.fstat(self._file.fileno()).st_size, 1)

    def open_text(self, default_encoding: str) -> io.TextIOWrapper:
        """Returns the content as text with universal newlines. A byte order mark overrides `default_encoding`.

        An undecodable byte becomes a lone surrogate, which valid text never has, so it invalidates only its own value.
        """
        # webencodings would resolve a name as a WHATWG label, and those lack many of Python's encodings.
        default = webencodings.Encoding(default_encoding, codecs.lookup(default_encoding))
        _, encoding = webencodings.decode(self._first_bytes, default)
        text = io.TextIOWrapper(self.content, encoding.codec_info.name, errors="surrogateescape")
        if encoding is not default:
            text.read(1)  # The byte order mark.
        return text


def _open_decompressed(file: io.BufferedReader) -> Any:
    """Returns a stream that supports `peek`, or `file` itself if it is not compressed."""
    first_bytes = file.peek(_MAGIC_BYTES)
    for magic, codec in _ARROW_CODECS_BY_MAGIC.items():
        if first_bytes.startswith(magic):
            return io.BufferedReader(pa.CompressedInputStream(file, codec))
    return lzma.LZMAFile(file) if first_bytes.startswith(_XZ_MAGIC) else file


@contextmanager
def open_file(path: Path) -> Iterator[OpenFile]:
    with translate_io_errors(path), path.open("rb") as file:
        yield OpenFile(path, file)
