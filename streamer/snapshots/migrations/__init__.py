"""Converts saved state from earlier formats. Each module is named after the format that it reads.

Migrations address the serialized tree by its string keys, so renaming a checkpoint's field does not affect them. They
run in two phases: `migrate_file` for each file, and `migrate_merged_snapshot` once the files of a chain or a
fleet have been merged.
"""

from streamer.columnar.serialization import SerializedTree, evaluate_tree
from streamer.snapshots.migrations import format_1, format_2

FORMAT_VERSION = 3


def migrate_file(tree: SerializedTree, format_version: int) -> tuple[SerializedTree, int]:
    """Converts one file to the current layout. Returns its tree, and the version for `migrate_merged_snapshot`."""
    if format_version == 1:
        return format_1.migrate_file(evaluate_tree(tree)), FORMAT_VERSION
    return tree, format_version


def migrate_merged_snapshot(snapshot: SerializedTree, format_version: int) -> SerializedTree:
    """Completes the conversion of a full snapshot with all shards. The result shares arrays with `snapshot`."""
    if format_version == 2:
        return format_2.migrate_snapshot(evaluate_tree(snapshot))
    return snapshot
