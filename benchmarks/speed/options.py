"""The command-line options that every part of the speed benchmark receives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    run_count: int = 3
    scale: float = 1  # multiplies the message count and the user count
    seed: int = 1
    has_tracker_fields: bool = False  # `peers` only; see Workload
    plot_path: str | None = None  # `peers` only
