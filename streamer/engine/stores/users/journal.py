"""Records which rows may have changed since the last checkpoint, so that an incremental one can save only those.

While `is_complete` is true, the journal has the (user, item) of every interaction since the last `drain_rows`. It is
false before the first checkpoint, and once an incremental checkpoint would cost as much as a full one.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.encoding import EncodedInteractions

_MIN_CAPACITY = 2**16


class RowJournal:
    def __init__(self) -> None:
        self.is_complete = False
        self._key_chunks: list[Array] = []  # A key is user << 32 | item.
        self._key_count = 0

    def add_interactions(self, interactions: EncodedInteractions, total_row_count: int) -> None:
        """`total_row_count` is the number of rows in the user store."""
        if not self.is_complete:
            return
        rows = np.flatnonzero(interactions.user)
        if not len(rows):
            return
        self._key_chunks.append(interactions.user[rows].astype(np.int64) << 32 | interactions.item[rows])
        self._key_count += len(rows)
        if self._key_count > max(total_row_count // 2, _MIN_CAPACITY):
            self.is_complete = False
            self._key_chunks = []

    def drain_rows(self) -> tuple[Array, Array]:
        """Returns the users and items of the distinct rows, and resets the journal. Some rows may no longer exist."""
        keys = np.sort(np.concatenate([np.empty(0, np.int64), *self._key_chunks]))
        keys = keys[np.diff(keys, prepend=-1) != 0]
        self.is_complete = True
        self._key_chunks = []
        self._key_count = 0
        return (keys >> 32).astype(np.int32), keys.astype(np.int32)
