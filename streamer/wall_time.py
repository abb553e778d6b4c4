"""The wall clock, and the format of timestamps in messages."""

import time
from datetime import UTC, datetime


def get_wall_time_ms() -> int:
    """Returns the wall time in milliseconds since the Unix epoch."""
    return time.time_ns() // 1_000_000


def format_timestamp(epoch_ms: int) -> str:
    """Formats `epoch_ms` as ISO 8601 in UTC, with milliseconds only if they are not 0."""
    utc_time = datetime.fromtimestamp(epoch_ms / 1000, UTC)
    return utc_time.isoformat(timespec="milliseconds" if epoch_ms % 1000 else "seconds")
