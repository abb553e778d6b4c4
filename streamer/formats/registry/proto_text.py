"""Compiles Protobuf schemas that a registry returns as source text. Redpanda before 25.2 has no other format."""

import base64
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401 (it loads the built-in types that schemas may import)
from google.protobuf import descriptor_pb2, descriptor_pool

_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")
_IMPORT = re.compile(r"""\bimport\s*(?:public|weak)?\s*["']([^"']+)""")
_SOURCE_FILE = "streamer-source.proto"
_IMPORTS_FILE = "imports"
_OUTPUT_FILE = "out"
_COMPILER_ERROR = re.compile(rf"^{_SOURCE_FILE}:(.{{,200}})", re.MULTILINE)


class SchemaCompileError(Exception):
    """The schema's source is invalid, so a retry cannot succeed."""


def compile_to_descriptor(schema_text: str, references: Mapping[str, str]) -> str:
    """Returns the schema as a Base64 file descriptor. `references` has the imported files in that format, by name.

    Returns `schema_text` unchanged if it is already Base64. Raises SchemaCompileError if it is invalid source.
    """
    if _BASE64.fullmatch(schema_text):
        return schema_text
    imports = descriptor_pb2.FileDescriptorSet(file=_collect_imports(schema_text, references))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, _SOURCE_FILE).write_text(schema_text, encoding="utf-8")
        Path(directory, _IMPORTS_FILE).write_bytes(imports.SerializeToString())
        # protoc runs in a subprocess, so that its stderr can be captured.
        arguments = [f"--descriptor_set_in={_IMPORTS_FILE}", "-I.", f"-o{_OUTPUT_FILE}", _SOURCE_FILE]
        command = [sys.executable, "-m", "grpc_tools.protoc", *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
        if result.returncode:
            if source_error := _COMPILER_ERROR.search(result.stderr):
                raise SchemaCompileError(source_error[1].strip())
            raise OSError(f"protoc failed: {result.stderr}")
        (descriptor,) = descriptor_pb2.FileDescriptorSet.FromString(Path(directory, _OUTPUT_FILE).read_bytes()).file
    return base64.b64encode(descriptor.SerializeToString()).decode()


def _collect_imports(schema_text: str, references: Mapping[str, str]) -> list[Any]:
    """Returns the file descriptors of `references`, and of the built-in files that are imported, even indirectly."""
    files_by_name = {
        name: descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(encoded_descriptor))
        for name, encoded_descriptor in references.items()
    }
    imported_names = _IMPORT.findall(schema_text)
    imported_names += [name for file in files_by_name.values() for name in file.dependency]
    for name in imported_names:  # The list grows during the iteration.
        if name not in files_by_name:
            with suppress(KeyError):  # protoc reports an unknown import.
                built_in_descriptor = descriptor_pool.Default().FindFileByName(name).serialized_pb
                files_by_name[name] = descriptor_pb2.FileDescriptorProto.FromString(built_in_descriptor)
                imported_names += files_by_name[name].dependency
    for name, file in files_by_name.items():
        file.name = name
    return list(files_by_name.values())
