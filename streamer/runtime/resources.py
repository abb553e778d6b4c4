"""What the operating system allows this process: CPU cores and address space. Also tunes the C library's heap."""

import ctypes
import functools
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from streamer.model.events import UNLIMITED
from streamer.settings import Settings

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")

_MIN_ADDRESS_SPACE_BYTES = 2**24
_STRICT_OVERCOMMIT_MODE = "2"

# NumPy's arrays are on the C library's heap. Only glibc has the functions that tune it; elsewhere nothing is done.
_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD_BYTES = 2**27
# These options of mallopt are from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def iter_cgroup_directories(cgroup_root: Path, membership_file: Path) -> Iterator[Path]:
    """Yields the directories of this process's control groups and of their ancestors, for cgroup version 1 or 2."""
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        group_path = Path(group.lstrip("/"))
        yield from (cgroup_root / controllers / path for path in (group_path, *group_path.parents))


@functools.cache
def count_usable_cores(cgroup_root: Path = CGROUP_ROOT, membership_file: Path = CGROUP_MEMBERSHIP_FILE) -> int:
    """Returns the minimum of the CPU affinity and the cgroup quotas, since a container sees all cores of its host."""
    core_counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory in iter_cgroup_directories(cgroup_root, membership_file):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The file is absent, or contains "max".
                quota, period = (int(word) for name in file_names for word in (directory / name).read_text().split())
                if quota > 0:
                    core_counts.append(math.ceil(quota / period))
    return min(core_counts)


def get_address_space_bytes(settings: Settings, proc_root: Path = Path("/proc")) -> int:
    """Returns how many bytes of address space the stores may reserve.

    The stores reserve it once, so that their tables never move. Normally only the pages in use count, and there is no
    limit. Under `ulimit -v` or strict overcommit, the entire reservation counts. Half of what the system then allows is
    left for threads, libraries and batches.
    """
    allowed_bytes = UNLIMITED
    soft_limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if soft_limit_bytes != resource.RLIM_INFINITY:
        allowed_bytes = min(allowed_bytes, soft_limit_bytes - psutil.Process().memory_info().vms)
    with suppress(OSError):  # Only Linux has these files.
        if (proc_root / "sys/vm/overcommit_memory").read_text().strip() == _STRICT_OVERCOMMIT_MODE:
            kilobytes = dict(re.findall(r"(\w+): +(\d+)", (proc_root / "meminfo").read_text()))
            allowed_bytes = min(allowed_bytes, 1024 * (int(kilobytes["CommitLimit"]) - int(kilobytes["Committed_AS"])))
    if allowed_bytes == UNLIMITED:
        return UNLIMITED
    # The pair store gets half of the reservation, and may need nearly all of `memory_limit`.
    needed_bytes = 2 * (settings.memory_limit or UNLIMITED)
    return max(min(allowed_bytes // 2, needed_bytes), _MIN_ADDRESS_SPACE_BYTES)


def tune_heap(mmap_threshold_bytes: int) -> None:
    """Makes all threads share one arena that retains its free memory, so that steps need not wait for new pages.

    An array of `mmap_threshold_bytes` or more is still mapped separately, and returns to the system when it is freed.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, mmap_threshold_bytes)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def release_free_memory() -> None:
    """Returns the heap's free pages to the system. They lie between arrays, so a large array could not reuse them."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))
