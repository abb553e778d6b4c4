"""Processor instructions that Numba does not offer, as functions for kernels. LLVM compiles them for any processor.

Loads and stores take an `array` and an `index`, may span several elements, and normally check no bounds. With
NUMBA_BOUNDSCHECK=1, each raises IndexError unless every byte that it accesses is inside `array`. A negative `index`
does not count from the end. Prefetches are never checked, because they cannot fault.

`Lanes` is a SIMD vector of 16 uint32. It exists because LLVM's auto-vectorized loops gain little on runs as short as
a user profile. The operators, `max` and `min` work element-wise as on NumPy arrays, and an integer operand is
broadcast to all lanes. A comparison returns lanes that are all ones or all zeros.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 16
type Lanes = Any
type _BinaryEmitter = Callable[[Any, Any, Any], Any]

_INT8, _INT32, _INT48, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(48), ir.IntType(64)
_INT48_BYTES = 6
_LANE_BYTES = 4
_LANES_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_COPY_BLOCK = ir.VectorType(_INT8, 32)
_JSON_BLOCK = ir.VectorType(_INT8, 64)
# Values of the `locality` operand of llvm.prefetch.
_INNERMOST_CACHE, _OUTER_CACHE = 3, 1

# Casts for kernels, where `int` keeps its argument's width. An unsigned index skips Numba's test for a negative one.
to_signed = cast(Callable[[Any], int], np.int64)
to_unsigned = cast(Callable[[Any], int], np.uint64)


def _count_bytes(value_type: Any) -> int:
    """Returns the size of an LLVM integer or vector type, without alignment padding."""
    if isinstance(value_type, ir.VectorType):
        return int(value_type.count) * _count_bytes(value_type.element)
    return int(value_type.width) // 8


class _ArrayCursor:
    """Emits memory accesses at byte offsets from `array[index]`. All operands are LLVM values."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> None:
        self._context = context
        self._builder = builder
        self._array = context.make_array(array_type)(context, builder, array)
        self._index = index
        self.address = builder.gep(self._array.data, [index])

    def emit_pointer(self, value_type: Any, byte_offset: Any = None) -> Any:
        """Returns a pointer to a `value_type` at `byte_offset`, without a bounds check."""
        address = self._builder.bitcast(self.address, cgutils.voidptr_t)
        if byte_offset is not None:
            address = self._builder.gep(address, [byte_offset])
        return self._builder.bitcast(address, value_type.as_pointer())

    def emit_bounds_check(self, byte_count: Any, byte_offset: Any = None) -> None:
        """Raises IndexError if the byte range leaves the array. Emits no code unless Numba checks bounds."""
        if not self._context.enable_boundscheck:
            return
        builder = self._builder
        array_bytes = builder.mul(self._array.nitems, self._array.itemsize)
        start = builder.mul(self._index, self._array.itemsize)
        if byte_offset is not None:
            start = builder.add(start, byte_offset)
        # The comparisons are unsigned, so a negative `start` or `byte_count` fails as a very large one.
        starts_outside = builder.icmp_unsigned(">", start, array_bytes)
        ends_outside = builder.icmp_unsigned(">", byte_count, builder.sub(array_bytes, start))
        with builder.if_then(builder.or_(starts_outside, ends_outside), likely=False):
            self._context.call_conv.return_user_exc(builder, IndexError, ("memory access is out of bounds",))

    def emit_load(self, value_type: Any, byte_offset: Any = None, alignment: int = 1) -> Any:
        self.emit_bounds_check(_INT64(_count_bytes(value_type)), byte_offset)
        return self._builder.load(self.emit_pointer(value_type, byte_offset), align=alignment)

    def emit_store(self, value: Any, byte_offset: Any = None, alignment: int = 1) -> None:
        self.emit_bounds_check(_INT64(_count_bytes(value.type)), byte_offset)
        self._builder.store(value, self.emit_pointer(value.type, byte_offset), align=alignment)

    def emit_remaining_count(self) -> Any:
        """Returns `len(array) - index`."""
        return self._builder.sub(self._array.nitems, self._index)


def _declare_array_intrinsic(result_type: Any, *operand_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, cursor, *operands)` into `function(array, index, *operands)`, which kernels can call."""

    def declare(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array, index, *operands = arguments
            result = emit(builder, _ArrayCursor(context, builder, signature.args[0], array, index), *operands)
            return context.get_dummy_value() if result_type is types.none else result

        def resolve_types(array_type: Any) -> Any:
            return result_type(array_type, types.int64, *operand_types), generate_code

        # Numba reads the argument count from the signature of the typing function.
        typers_by_operand_count = (
            lambda _, array, index: resolve_types(array),
            lambda _, array, index, first: resolve_types(array),
            lambda _, array, index, first, second: resolve_types(array),
            lambda _, array, index, first, second, third: resolve_types(array),
        )
        return intrinsic(typers_by_operand_count[len(operand_types)])

    return declare


def _emit_prefetch(builder: Any, address: Any, locality: int) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading, into_data_cache = _INT32(0), _INT32(1)
    builder.call(
        function, [builder.bitcast(address, cgutils.voidptr_t), for_reading, _INT32(locality), into_data_cache]
    )


@_declare_array_intrinsic(types.none)
def prefetch(builder: Any, cursor: _ArrayCursor) -> None:
    """Prefetches the cache line of `array[index]`."""
    _emit_prefetch(builder, cursor.address, _INNERMOST_CACHE)


@_declare_array_intrinsic(types.none)
def prefetch_record(builder: Any, cursor: _ArrayCursor) -> None:
    """Prefetches the cache lines of the first and the last byte of the record `array[index]`."""
    _emit_prefetch(builder, cursor.address, _INNERMOST_CACHE)
    next_record = builder.bitcast(builder.gep(cursor.address, [_INT64(1)]), cgutils.voidptr_t)
    _emit_prefetch(builder, builder.gep(next_record, [_INT64(-1)]), _INNERMOST_CACHE)


@_declare_array_intrinsic(types.none)
def prefetch_to_outer_cache(builder: Any, cursor: _ArrayCursor) -> None:
    """Prefetches the cache line of `array[index]` into an outer cache, which allows more outstanding misses."""
    _emit_prefetch(builder, cursor.address, _OUTER_CACHE)


@_declare_array_intrinsic(types.int64)
def load_word(_builder: Any, cursor: _ArrayCursor) -> Any:
    """Returns the 8 bytes that start at `array[index]` as an int64."""
    return cursor.emit_load(_INT64)


@_declare_array_intrinsic(types.int64)
def load_byte(builder: Any, cursor: _ArrayCursor) -> Any:
    """Returns `array[index]` of a uint8 array, without Numba's test for a negative `index`."""
    return builder.zext(cursor.emit_load(_INT8), _INT64)


@_declare_array_intrinsic(types.int64)
def find_special_json_bytes(builder: Any, cursor: _ArrayCursor) -> Any:
    """Returns a bitmask of the quotes, backslashes, control and non-ASCII bytes in `array[index : index + 64]`."""
    block = cursor.emit_load(_JSON_BLOCK)
    # The comparison is signed, so non-ASCII bytes are negative and match as well.
    is_special = builder.icmp_signed("<", block, _JSON_BLOCK([ord(" ")] * _JSON_BLOCK.count))
    for byte in b'"\\':
        is_special = builder.or_(is_special, builder.icmp_signed("==", block, _JSON_BLOCK([byte] * _JSON_BLOCK.count)))
    return builder.bitcast(is_special, _INT64)


@intrinsic  # type: ignore[untyped-decorator]
def copy_32_bytes(_context: Any, source: Any, _source_index: Any, target: Any, _target_index: Any) -> Any:
    """Copies the 32 bytes that start at `source[source_index]` to `target[target_index]`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        block = _ArrayCursor(context, builder, source, *arguments[:2]).emit_load(_COPY_BLOCK)
        _ArrayCursor(context, builder, target, *arguments[2:]).emit_store(block)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), generate_code


@_declare_array_intrinsic(types.int64, types.int64)
def load_int48(builder: Any, cursor: _ArrayCursor, packed_index: Any) -> Any:
    """Returns element `packed_index` of the packed 6-byte integers that start at `array[index]`."""
    return builder.sext(cursor.emit_load(_INT48, builder.mul(packed_index, _INT64(_INT48_BYTES))), _INT64)


@_declare_array_intrinsic(types.none, types.int64, types.int64)
def store_int48(builder: Any, cursor: _ArrayCursor, packed_index: Any, value: Any) -> None:
    """Stores the low 48 bits of `value` where `load_int48` reads them."""
    cursor.emit_store(builder.trunc(value, _INT48), builder.mul(packed_index, _INT64(_INT48_BYTES)))


@_declare_array_intrinsic(types.none, types.int64, types.int64, types.int64)
def move_bytes(builder: Any, cursor: _ArrayCursor, source_offset: Any, target_offset: Any, byte_count: Any) -> None:
    """Copies `byte_count` bytes between two byte offsets from `array[index]`. The ranges may overlap."""
    cursor.emit_bounds_check(byte_count, source_offset)
    cursor.emit_bounds_check(byte_count, target_offset)
    source, target = cursor.emit_pointer(_INT8, source_offset), cursor.emit_pointer(_INT8, target_offset)
    cgutils.raw_memmove(builder, target, source, byte_count, 1)


@intrinsic  # type: ignore[untyped-decorator]
def count_trailing_zeros(_context: Any, value: Any) -> Any:
    """Returns the index of the lowest set bit. `value` must not be 0."""
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@intrinsic  # type: ignore[untyped-decorator]
def compute_bit_length(_context: Any, value: Any) -> Any:
    """Equivalent to `int.bit_length`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.sub(_INT64(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def is_unlikely(_context: Any, condition: Any) -> Any:
    """Returns `condition`, with a branch hint that it is rarely true."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(cgutils.bool_t, [cgutils.bool_t] * 2)
        expect = cgutils.get_or_insert_function(builder.module, function_type, "llvm.expect.i1")
        return builder.call(expect, [arguments[0], cgutils.false_bit])

    return types.boolean(types.boolean), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def disable_inlining(_context: Any = None) -> Any:
    """Marks the calling function `noinline`. Inlining it into each of its callers would double the compile time."""

    def generate_code(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return types.none(), generate_code


class _LanesType(types.Type):  # type: ignore[misc]
    """The Numba type of `Lanes`."""


_LANES_TYPE = _LanesType("lanes")
register_model(_LanesType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LANES_VECTOR))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    """Returns a vector with the integer `value` in every lane. A vector is returned unchanged."""
    if value.type == _LANES_VECTOR:
        return value
    first_lane = builder.insert_element(_LANES_VECTOR(None), builder.trunc(value, _INT32), _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, _LANES_VECTOR(None))


def _register_lanes_operator(function: Any, emit: _BinaryEmitter) -> None:
    """Overloads the binary `function` for two vectors, or a vector and an integer."""

    @type_callable(function)  # type: ignore[untyped-decorator]
    def create_typer(_context: Any) -> Any:
        return lambda left, right: _LANES_TYPE if _LANES_TYPE in (left, right) else None

    def generate_code(_context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        return emit(builder, *(_emit_broadcast(builder, operand) for operand in operands))

    for operand_types in ((_LANES_TYPE, _LANES_TYPE), (_LANES_TYPE, types.Integer), (types.Integer, _LANES_TYPE)):
        lower_builtin(function, *operand_types)(generate_code)


def _make_comparison_emitter(predicate: str) -> _BinaryEmitter:
    return lambda builder, left, right: builder.sext(builder.icmp_unsigned(predicate, left, right), _LANES_VECTOR)


def _make_selection_emitter(predicate: str) -> _BinaryEmitter:
    return lambda builder, left, right: builder.select(builder.icmp_unsigned(predicate, left, right), left, right)


for _function, _emit in {
    operator.add: ir.IRBuilder.add,
    operator.sub: ir.IRBuilder.sub,
    operator.mul: ir.IRBuilder.mul,
    operator.and_: ir.IRBuilder.and_,
    operator.or_: ir.IRBuilder.or_,
    operator.lshift: ir.IRBuilder.shl,
    operator.rshift: ir.IRBuilder.lshr,
    operator.eq: _make_comparison_emitter("=="),
    operator.ne: _make_comparison_emitter("!="),
    max: _make_selection_emitter(">"),
    min: _make_selection_emitter("<"),
}.items():
    _register_lanes_operator(_function, _emit)


@_declare_array_intrinsic(_LANES_TYPE)
def load_lanes(_builder: Any, cursor: _ArrayCursor) -> Any:
    """Returns `array[index : index + LANE_COUNT]` as a vector."""
    return cursor.emit_load(_LANES_VECTOR, alignment=_LANE_BYTES)


@_declare_array_intrinsic(_LANES_TYPE)
def load_lanes_masked(builder: Any, cursor: _ArrayCursor) -> Any:
    """Like `load_lanes`, but lanes past the end of `array` are 0 and are not read. `index` may equal `len(array)`."""
    cursor.emit_bounds_check(_INT64(0))
    remaining_count = _emit_broadcast(builder, cursor.emit_remaining_count())
    is_in_bounds = builder.icmp_signed("<", _LANES_VECTOR(list(range(LANE_COUNT))), remaining_count)
    operands = cursor.emit_pointer(_LANES_VECTOR), _INT32(_LANE_BYTES), is_in_bounds, _LANES_VECTOR(None)
    function_type = ir.FunctionType(_LANES_VECTOR, [operand.type for operand in operands])
    masked_load = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.masked.load.v{LANE_COUNT}i32.p0")
    return builder.call(masked_load, operands)


@_declare_array_intrinsic(types.none, _LANES_TYPE)
def store_lanes(_builder: Any, cursor: _ArrayCursor, lanes: Any) -> None:
    """Stores `lanes` in `array[index : index + LANE_COUNT]`."""
    cursor.emit_store(lanes, alignment=_LANE_BYTES)


@intrinsic  # type: ignore[untyped-decorator]
def select_lanes(_context: Any, _condition: Any, if_true: Any, if_false: Any) -> Any:
    """Equivalent to `np.where`, for vectors."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        condition = builder.icmp_unsigned("!=", arguments[0], _LANES_VECTOR(None))
        return builder.select(condition, *(_emit_broadcast(builder, operand) for operand in arguments[1:]))

    return _LANES_TYPE(_LANES_TYPE, if_true, if_false), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def compute_lane_bitmask(_context: Any, _lanes: Any) -> Any:
    """Returns a bitmask of the nonzero lanes."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        is_nonzero = builder.icmp_unsigned("!=", arguments[0], _LANES_VECTOR(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANE_COUNT)), _INT64)

    return types.int64(_LANES_TYPE), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def compute_lane_bit_lengths(_context: Any, _lanes: Any) -> Any:
    """Returns the `int.bit_length` of each lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_LANES_VECTOR, [_LANES_VECTOR, cgutils.bool_t])
        count_leading_zeros = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.ctlz.v{LANE_COUNT}i32"
        )
        leading_zeros = builder.call(count_leading_zeros, [arguments[0], cgutils.false_bit])
        return builder.sub(_LANES_VECTOR([_INT32.width] * LANE_COUNT), leading_zeros)

    return _LANES_TYPE(_LANES_TYPE), generate_code
