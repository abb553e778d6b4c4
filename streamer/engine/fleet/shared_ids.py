"""Lets engines refer to ids by number in what they send to each other, although each numbers them in its own way.

A sender names each number once. Its messages must therefore be read in the order in which they were made.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.columnar.intrinsics import to_unsigned
from streamer.columnar.jit import kernel
from streamer.columnar.serialization import SerializedTree, deserialize
from streamer.engine.memory.id_table import IdTable, IdTableCheckpoint


@dataclass(frozen=True)
class NewIds:
    ids: IdTableCheckpoint
    starts_over: bool  # The earlier numbers of this sender mean nothing any more.


class SharedIds:
    """It serves one series of messages, in both directions."""

    def __init__(self, ids: IdTable) -> None:
        self._ids, self._is_told = ids, np.zeros(0, bool)
        self._own_numbers: dict[int, Array] = defaultdict(lambda: np.zeros(1, np.int32))  # by the sender's number

    def tell(self, *numbers: Array) -> NewIds:
        """Returns what must be sent together with these numbers."""
        starts_over, self._is_told = not len(self._is_told), ensure_capacity(self._is_told, self._ids.code_limit)
        new, count = np.empty(len(self._is_told) + 1, np.int32), 0
        for used in numbers:
            count = _find_untold(np.require(used, np.int32, ("C", "W")), self._is_told, new, count)
        return NewIds(self._ids.create_checkpoint(np.sort(new[:count])), starts_over)

    def hear(self, sender: int, new: NewIds) -> Array:
        """Returns an array that has this engine's number at the index of each of the sender's."""
        if new.starts_over:
            self._own_numbers.pop(sender, None)
        numbers = self._own_numbers[sender] = ensure_capacity(
            self._own_numbers[sender], new.ids.codes.max(initial=0) + 1
        )
        numbers[new.ids.codes] = self._ids.intern_ids(new.ids.ids)
        return numbers

    def hear_all(self, sent: Sequence[SerializedTree | None], key: str) -> list[Array]:
        """Takes what each engine has sent, with its NewIds under `key`. This engine's own None gets an empty array."""
        none = np.empty(0, np.int32)
        return [self.hear(sender, deserialize(NewIds, each[key])) if each else none for sender, each in enumerate(sent)]

    def prepare_freeing(self, in_use: Array) -> None:
        """Marks the numbers that the others may still refer to. The rest may be given to other ids afterwards."""
        self._is_told = np.zeros(0, bool)
        for numbers in self._own_numbers.values():
            in_use[numbers] = True


@kernel
def _find_untold(numbers: Array, is_told: Array, new: Array, count: int) -> int:
    """Appends them to the first `count` of `new`, and marks them as told. Returns the new count."""
    for number in numbers:
        new[to_unsigned(count)] = number
        count += not is_told[to_unsigned(number)]
        is_told[to_unsigned(number)] = True
    return count
