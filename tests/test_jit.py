import os
import subprocess
import sys

import pytest

from streamer.worker.precompile import precompile

pytestmark = pytest.mark.slow


PRINT_COMPILED_KERNELS = """
from numba.core import event
from streamer.worker.precompile import precompile
with event.install_recorder("numba:compile") as recorder:
    precompile()
print([compilation.data["dispatcher"] for _, compilation in recorder.buffer])
"""

CALL_TWO_KERNELS = """
import logging
import numpy as np
from streamer.columnar.columns import StringArray
logging.basicConfig(level=logging.INFO)
StringArray.from_strings(["a", "b"])[np.array([1])]
"""


def test_a_second_start_compiles_nothing():
    precompile()
    assert subprocess.check_output([sys.executable, "-c", PRINT_COMPILED_KERNELS], text=True) == "[]\n"


def test_only_a_start_that_compiles_logs_it_and_only_once(tmp_path):
    command = [sys.executable, "-c", CALL_TWO_KERNELS]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first_log, second_log = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr for _ in range(2)
    )
    assert first_log.count("compiling kernels") == 1
    assert str(tmp_path) in first_log
    assert second_log == ""
