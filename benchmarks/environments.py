"""Virtual environments for the peers: the third-party libraries that streamer is compared with."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path


def ensure_environment(name: str, *requirements: str, without_dependencies: tuple[str, ...] = ()) -> Path:
    """Returns the interpreter of an environment that has `requirements`, creating it in the user's cache if needed.

    The requirements in `without_dependencies` are installed with `--no-deps`.
    """
    digest = hashlib.sha256(repr((requirements, without_dependencies)).encode()).hexdigest()[:8]
    cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    directory = Path(cache_directory, "streamer", "peers", f"{name}-{digest}")
    interpreter = directory / "bin" / "python"
    completion_marker = directory / "complete"
    if not completion_marker.exists():
        print(f"installing {name}", file=sys.stderr)
        uv_command = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv_command, "venv", "--clear", "--python", sys.executable, directory], check=True)
        install_command = [*uv_command, "pip", "install", "--python", str(interpreter)]
        subprocess.run([*install_command, *requirements], check=True)
        if without_dependencies:
            subprocess.run([*install_command, "--no-deps", *without_dependencies], check=True)
        completion_marker.touch()
    return interpreter
