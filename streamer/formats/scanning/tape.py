"""The tape: a flat array of nodes that locate values in their messages, without Python objects.

A scanner writes a node for each message, and for each value in it that a mapping may read. Nodes are in pre-order: the
elements of an array, or the members of an object, follow its node. Node 0 stands for every null or missing value.

A `ScannedColumn` is a sequence of Python values, so every decoding rule can read it. It also has fast paths for the
common kinds of value. Those only copy: this module has no rule on what an id or a timestamp may be.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.buffers import PADDING
from streamer.columnar.columns import Array, Record, StringArray, ensure_capacity
from streamer.columnar.intrinsics import copy_32_bytes, prefetch, to_unsigned
from streamer.columnar.jit import higher_order_helper, inline_helper, kernel
from streamer.formats.scanning.spans import MAX_INTEGER_BYTES, Spans, are_bytes_equal, hash_bytes, write_integer

# The kinds of node. Each is one bit. TEXT is valid UTF-8 that needs no unescaping, and an INTEGER fits in 64 bits.
# Only binary formats have a FLOAT, whose `number` holds its bits, or a SYMBOL, which is a boolean or an enum value.
NULL, EMPTY_TEXT, TEXT, ESCAPED_TEXT, INTEGER, FLOAT, SYMBOL, OTHER, ARRAY, OBJECT = (1 << bit for bit in range(10))
ANY_TEXT = EMPTY_TEXT | TEXT | ESCAPED_TEXT
# The results with which a scanner gives up on a message.
NEEDS_PARSER = 0  # The message is invalid or unsupported, so the reference parser must decide.
TAPE_FULL = -1  # The node array must grow first.
NODE = np.dtype(
    [
        ("kind", np.int16),
        ("name", np.int16),  # The name code of a member, or UNNAMED.
        ("subtree_end", np.int32),  # The index of the next node that is not a descendant of this one.
        ("start", np.int32),  # The byte range of the value. For a string, it excludes the quotes.
        ("end", np.int32),
        ("number", np.int64),  # The value of an integer, or the length of an array.
    ],
    align=True,
)
UNNAMED = 0
_PREFETCH_DISTANCE_ROWS = 40  # The messages have left the CPU cache by the time that their strings are copied.
_NAME_MASK_BITS = 64
_MAX_DISTINCT_VALUES = 1024
_MAX_PROBES = 16
_INITIAL_NODES_PER_MESSAGE = 8
_MAX_NODES_PER_MESSAGE = 256
_SPARE_NODE_COUNT = 4096


class ScanBuffers(NamedTuple):
    """The input and the output of a scanner's kernel. The first three fields are those of `Spans`."""

    data: Array
    starts: Array
    ends: Array
    nodes: Array
    root_nodes: Array  # The node index of each message.


class TapeWriter:
    """Runs a scanner's kernel, which is `scan_messages` for one format, and grows the node array as needed."""

    def __init__(self, scan_kernel: Callable[..., tuple[int, int]]) -> None:
        self._scan_kernel = scan_kernel
        self._nodes_per_message = _INITIAL_NODES_PER_MESSAGE  # Estimated from the previous batch.

    def write(self, spans: Spans, rules: Any) -> tuple[Array, Array]:
        """Returns the nodes, and the root node of each message, which is 0 if the message needs the parser."""
        nodes = np.empty(self._nodes_per_message * len(spans) + _SPARE_NODE_COUNT, NODE)
        nodes[0] = (NULL, UNNAMED, 1, 0, 0, 0)
        root_nodes = np.zeros(len(spans), np.int64)
        node_count = 1
        message_count = 0
        while True:
            buffers = ScanBuffers(spans.data, spans.starts, spans.ends, nodes, root_nodes)
            node_count, message_count = self._scan_kernel(buffers, node_count, message_count, rules)
            if message_count == len(root_nodes):
                self._nodes_per_message = min(node_count // max(message_count, 1) + 2, _MAX_NODES_PER_MESSAGE)
                return nodes[:node_count], root_nodes
            nodes = ensure_capacity(nodes, len(nodes) + 1)


@higher_order_helper
def scan_messages(
    scan_message: Callable[..., int], buffers: ScanBuffers, node_count: int, first_index: int, rules: Any
) -> tuple[int, int]:
    """Scans from message `first_index` until the node array is full. Returns the total node and message counts.

    `scan_message` appends nodes at `node_count`, and returns the new count, NEEDS_PARSER or TAPE_FULL.
    """
    for index in range(first_index, len(buffers.root_nodes)):
        start, end = buffers.starts[index], buffers.ends[index]
        result = scan_message(buffers.data, start, end, index, rules, buffers.nodes, node_count)
        if result == TAPE_FULL:
            return node_count, index
        if result != NEEDS_PARSER:
            buffers.root_nodes[index] = node_count
            node_count = result
    return node_count, len(buffers.root_nodes)


class Tape(NamedTuple):
    data: Array
    nodes: Array
    get_name_code: Callable[[str], int | None]  # Returns None for a name whose members have no nodes.
    parse_column: Callable[[ScannedColumn], list[Any]]  # Converts a column to Python values.


class ScannedColumn(Sequence[Any]):
    def __init__(self, tape: Tape, node_indices: Array) -> None:
        """`node_indices` has the node of each row in `tape`."""
        self.tape = tape
        self.node_indices = node_indices
        self._member_name_mask = -1  # The bit of a name code is cleared once it is known that no row has that member.

    def __len__(self) -> int:
        return len(self.node_indices)

    def __getitem__(self, row: Any) -> Any:
        return self.values[row]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    @cached_property
    def values(self) -> list[Any]:
        return self.tape.parse_column(self)

    @cached_property
    def _summary(self) -> tuple[int, int]:
        """The union of the rows' kinds, and an upper bound on their size as strings."""
        return _summarize_nodes(self.tape.nodes, self.node_indices)

    def has_any_kind(self, kinds: int) -> bool:
        return bool(self._summary[0] & kinds)

    def match_kinds(self, kinds: int) -> Array:
        """Returns a mask of the rows that have one of `kinds`."""
        if not (self.has_any_kind(kinds) and self.has_any_kind(~kinds)):
            return np.full(len(self), self.has_any_kind(kinds))
        return np.asarray(self.get_node_field("kind") & kinds != 0)

    def get_node_field(self, name: str) -> Array:
        """Returns the NODE field `name` of each row."""
        return np.asarray(self.tape.nodes[name][self.node_indices])

    def take(self, rows: Array | slice) -> ScannedColumn:
        return ScannedColumn(self.tape, self.node_indices[rows])

    def append_null(self) -> ScannedColumn:
        """Returns this column with a null row appended."""
        return ScannedColumn(self.tape, np.append(self.node_indices, 0))

    def select_where(self, mask: Array, other: ScannedColumn | None = None) -> ScannedColumn:
        """Keeps the rows where `mask` is true. The others become null, or come from `other`, on the same tape."""
        return ScannedColumn(self.tape, np.where(mask, self.node_indices, 0 if other is None else other.node_indices))

    def get_child(self, step: str | int) -> ScannedColumn | None:
        """Returns the member or element `step` of each row, or null. Returns None if the scan ignored that name."""
        if isinstance(step, int):
            lengths, elements = self.select_where(self.match_kinds(ARRAY)).flatten_elements()
            element_indices = np.where(lengths > step, lengths.cumsum() - lengths + step, len(elements))
            return elements.append_null().take(element_indices)
        if (name_code := self.tape.get_name_code(step)) is None:
            return None
        members = ScannedColumn(self.tape, np.zeros(len(self), np.int64))
        kinds = NULL if len(self) else 0
        byte_count = len(self)
        if self._member_name_mask >> name_code % _NAME_MASK_BITS & 1:
            summary = _find_members(self.tape.nodes, self.node_indices, name_code, members.node_indices)
            self._member_name_mask, kinds, byte_count = summary
        members._summary = kinds, byte_count
        return members

    def flatten_elements(self) -> tuple[Array, ScannedColumn]:
        """Returns the number of elements in each row, and all of them. An object counts as an array of one."""
        lengths = np.where(self.match_kinds(ARRAY), self.get_node_field("number"), self.match_kinds(OBJECT))
        element_nodes = np.empty(lengths.sum(), np.int64)
        _find_elements(self.tape.nodes, self.node_indices, element_nodes)
        return lengths, ScannedColumn(self.tape, element_nodes)

    def to_strings(self) -> StringArray | None:
        """Returns the strings, with integers in decimal and nulls as empty, or None if a row has another kind."""
        if self.has_any_kind(~(NULL | EMPTY_TEXT | TEXT | INTEGER)):
            return None
        offsets = np.empty(len(self) + 1, np.int64)
        encoded = np.empty(self._summary[1] + len(PADDING), np.uint8)
        _copy_strings(self.tape.data, self.tape.nodes, self.node_indices, offsets, encoded)
        return StringArray(offsets, encoded[: offsets[-1]])

    def encode_dictionary(self) -> tuple[list[Any], Array] | None:
        """Returns the distinct values and each row's index into them, or None unless they are few and scalar."""
        if self.has_any_kind(~(NULL | ANY_TEXT | INTEGER | SYMBOL)):
            return None
        codes = np.empty_like(self.node_indices)
        first_nodes = np.empty(_MAX_DISTINCT_VALUES, np.int64)
        slots = np.zeros(8 * _MAX_DISTINCT_VALUES, np.int16)
        distinct_count = _encode_values(self.tape.data, self.tape.nodes, self.node_indices, slots, first_nodes, codes)
        return None if distinct_count < 0 else (ScannedColumn(self.tape, first_nodes[:distinct_count]).values, codes)


@inline_helper
def _bound_string_bytes(node: Record) -> int:
    """Returns an upper bound on the size of `node` as a NUL-terminated string."""
    return int(1 + (MAX_INTEGER_BYTES if node.kind == INTEGER else node.end - node.start))


@kernel
def _summarize_nodes(nodes: Array, node_indices: Array) -> tuple[int, int]:
    """Returns the union of the nodes' kinds, and an upper bound on their total size as strings."""
    kinds = byte_count = 0
    for node_index in node_indices:
        node = nodes[to_unsigned(node_index)]
        kinds |= node.kind
        byte_count += _bound_string_bytes(node)
    return kinds, byte_count


@kernel
def _find_members(nodes: Array, object_nodes: Array, name_code: int, member_nodes: Array) -> tuple[int, int, int]:
    """Writes each object's member with `name_code`, or 0, to `member_nodes`. Of duplicate members, the last wins.

    Returns a bitmask of all the name codes that occur, followed by `_summarize_nodes` of `member_nodes`.
    """
    name_mask = kinds = byte_count = 0
    for row in range(len(object_nodes)):
        node_index = object_nodes[row] + 1
        subtree_end = nodes[to_unsigned(object_nodes[row])].subtree_end
        match_index = 0
        while node_index < subtree_end:
            node = nodes[to_unsigned(node_index)]
            name_mask |= 1 << (node.name & _NAME_MASK_BITS - 1)
            match_index = node_index if node.name == name_code else match_index
            node_index = node.subtree_end
        member_nodes[row] = match_index
        member = nodes[to_unsigned(match_index)]
        kinds |= member.kind
        byte_count += _bound_string_bytes(member)
    return name_mask, kinds, byte_count


@kernel
def _find_elements(nodes: Array, parent_nodes: Array, element_nodes: Array) -> None:
    element_count = 0
    for parent_index in parent_nodes:
        node_index = parent_index + (nodes[parent_index].kind != OBJECT)  # An object is its own single element.
        subtree_end = nodes[parent_index].subtree_end
        while node_index < subtree_end:
            element_nodes[to_unsigned(element_count)] = node_index
            element_count += 1
            node_index = nodes[to_unsigned(node_index)].subtree_end


@kernel
def _copy_strings(data: Array, nodes: Array, node_indices: Array, offsets: Array, encoded: Array) -> None:
    """Fills `offsets` and `encoded` as a StringArray. `encoded` must have padding, because whole blocks are copied."""
    end = offsets[0] = 0
    for row in range(len(node_indices)):
        node = nodes[to_unsigned(node_indices[row])]
        prefetch_row = min(row + _PREFETCH_DISTANCE_ROWS, len(node_indices) - 1)
        prefetch_node = nodes[to_unsigned(node_indices[to_unsigned(prefetch_row)])]
        prefetch(data, prefetch_node.start)
        prefetch(data, prefetch_node.end)
        if node.kind == TEXT:
            for offset in range(0, node.end - node.start, 32):
                copy_32_bytes(data, node.start + offset, encoded, end + offset)
            end += node.end - node.start
        elif node.kind == INTEGER:
            end = write_integer(node.number, encoded, end)
        encoded[to_unsigned(end)] = 0
        end += 1
        offsets[row + 1] = end


@kernel
def _encode_values(
    data: Array, nodes: Array, node_indices: Array, slots: Array, first_nodes: Array, codes: Array
) -> int:
    """Dictionary-encodes the nodes into `codes`, and writes the first node of each distinct value to `first_nodes`.

    `slots` is a zeroed hash table with linear probing, whose entries are a code plus 1. Returns the number of distinct
    values, or -1 if `first_nodes` is full or a probe sequence exceeds _MAX_PROBES.
    """
    distinct_count = 0
    for row in range(len(node_indices)):
        node = nodes[node_indices[row]]
        length = node.end - node.start
        value_hash = hash_bytes(data, node.start, length)
        code = -1
        for probe in range(_MAX_PROBES):
            slot = (value_hash + probe) & (len(slots) - 1)
            if not slots[slot] and distinct_count < len(first_nodes):
                first_nodes[distinct_count] = node_indices[row]
                distinct_count += 1
                slots[slot] = distinct_count
            if not slots[slot]:
                return -1
            other = nodes[first_nodes[slots[slot] - 1]]
            may_be_equal = other.kind == node.kind and other.number == node.number and other.end - other.start == length
            if may_be_equal and are_bytes_equal(data, node.start, data, other.start, length):
                code = slots[slot] - 1
                break
        if code < 0:
            return -1
        codes[row] = code
    return distinct_count
