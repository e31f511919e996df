"""Explicit vector instructions for Numba.

A vector is an LLVM vector of any length, which LLVM lowers to as many AVX-512, AVX2 or NEON
registers as it takes. A mask is a plain unsigned integer with one bit for each lane, so 8, 16, 32
or 64 lanes can be compared and selected. Operators take two vectors, or a vector and a number.

These functions can be called from compiled loops only. Arrays must be C-contiguous, and an offset
counts elements from the start of the array, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shapquad.jit.compiling import internal

Vector: TypeAlias = Any  # for annotating compiled helpers


def doubles_per_register() -> int:
    """8 for AVX-512, else 4. NEON's registers hold only 2, but it has twice as many as AVX2."""
    features = config.CPU_FEATURES
    if features is None and (of_host := internal("codegen:get_host_cpu_features")):
        features = of_host()
    return 8 if "+avx512f" in (features or "") else 4


class VectorType(types.Type):
    """Numba's type for `lanes` numbers of type `dtype` held in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    """The lanes `picks` of two LLVM vectors that are laid end to end."""
    indices = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
    return builder.shuffle_vector(first, second, indices)


def _vector_among(*operands: Any) -> VectorType | None:
    """The operands' one vector type, if the others are numbers."""
    vectors = {operand for operand in operands if not isinstance(operand, types.Number)}
    vector = vectors.pop() if len(vectors) == 1 else None
    return vector if isinstance(vector, VectorType) else None


def _widen(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    """`value` as a vector: itself, or a number repeated in every lane."""
    if isinstance(given, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    number = context.cast(builder, value, given, vector.dtype)
    single = builder.insert_element(empty, number, ir.IntType(32)(0))
    return shuffle(builder, single, empty, [0] * vector.lanes)


def _widen_all(context: Any, builder: Any, values: Any, given: Any) -> list[Any]:
    vector = _vector_among(*given)
    assert vector is not None
    return [_widen(context, builder, v, g, vector) for v, g in zip(values, given, strict=True)]


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: VectorType) -> Any:
    """The address of a vector in the array args[0] at the offset args[1]."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    if getattr(context, "enable_boundscheck", False) and (
        check := internal("cgutils:do_boundscheck")
    ):
        for end in (offset, builder.add(offset, offset.type(vector.lanes - 1))):
            check(context, builder, end, array.nitems)
    pointer = builder.gep(array.data, [offset])
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(name, fnty=prototype), operands)


def call_llvm(builder: Any, name: str, operands: list[Any]) -> Any:
    """Call the LLVM function `name` on float vectors of one type."""
    kind = operands[0].type
    suffix = f"v{kind.count}f{64 if isinstance(kind.element, ir.DoubleType) else 32}"
    return _call(builder, f"llvm.{name}.{suffix}", kind, operands)


@intrinsic
def lanes_of(typing: Any, masks: Any) -> Any:
    """A vector's length, or the bits in an element of an array of masks, known when compiling."""
    lanes = masks.lanes if isinstance(masks, VectorType) else masks.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.intp, lanes)

    return types.IntegerLiteral(lanes)(masks), generate


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The `lanes` elements of `array` from `offset` on. `lanes` is a compile-time constant."""
    if array.layout != "C" or not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return vector(array, offset, lanes), generate


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array` from `offset` on."""
    if array.layout != "C" or array.dtype != vector.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=1)

    return types.void(array, offset, vector), generate


def _converted(context: Any, builder: Any, value: Any, given: VectorType, dtype: Any) -> Any:
    """A float vector in another float type."""
    if given.dtype == dtype:
        return value
    convert = builder.fpext if dtype.bitwidth > given.dtype.bitwidth else builder.fptrunc
    return convert(value, context.get_value_type(VectorType(dtype, given.lanes)))


@intrinsic
def store_rounded(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """`store` for an array of either float type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, VectorType(array.dtype, vector.lanes))
        builder.store(_converted(context, builder, args[2], vector, array.dtype), address, align=1)

    return (types.void(array, offset, vector), generate) if array.layout == "C" else None


@intrinsic
def add_to(typing: Any, array: Any, offset: Any, vector: Any, factor: Any) -> Any:
    """Add vector * factor, of either float type, to `array` from `offset` on, in its own type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, VectorType(array.dtype, vector.lanes))
        old = builder.load(address, align=1)
        factors = _widen_all(context, builder, args[2:], signature.args[2:])
        if vector.dtype == array.dtype:
            new = call_llvm(builder, "fmuladd", [*factors, old])
        else:
            product = _converted(context, builder, builder.fmul(*factors), vector, array.dtype)
            new = builder.fadd(old, product)
        builder.store(new, address, align=1)

    return (types.void(array, offset, vector, factor), generate) if array.layout == "C" else None


@intrinsic(prefer_literal=True)
def load_rows(
    typing: Any, table: Any, first_row: Any, picks: Any, at: Any, step: Any, count: Any, lanes: Any
) -> Any:
    """A tuple of `count` rows of `lanes` numbers: the i-th is first_row + picks[at + i * step]."""
    if table.layout != "C" or not all(isinstance(n, types.IntegerLiteral) for n in (count, lanes)):
        return None
    vector, pick = VectorType(table.dtype, lanes.literal_value), VectorType(picks.dtype, 1)
    loaded = types.UniTuple(vector, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, start, stride = (
            context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 3, 4)
        )
        place = args[0], builder.mul(first, first.type(vector.lanes))
        base = _address(context, builder, types.void(table, types.intp), place, vector)
        # This hides the sum from LLVM, which would otherwise add `first_row` to every pick.
        base = builder.asm(ir.FunctionType(base.type, [base.type]), "", "=r,0", [base], False)
        rows = []
        for row in range(len(loaded)):
            place = args[2], builder.add(start, builder.mul(stride, start.type(row)))
            address = _address(context, builder, types.void(picks, types.intp), place, pick)
            picked = builder.extract_element(builder.load(address, align=1), start.type(0))
            picked = context.cast(builder, picked, picks.dtype, types.intp)
            # This address is never read. Making it checks the bounds, where Numba is told to.
            last = builder.mul(builder.add(first, picked), first.type(vector.lanes))
            _address(context, builder, types.void(table, types.intp), (args[0], last), vector)
            rows.append(builder.load(builder.gep(base, [picked]), align=1))
        return context.make_tuple(builder, loaded, rows)

    return loaded(table, first_row, picks, at, step, count, lanes), generate


@intrinsic
def row_sums(typing: Any, rows: Any, other_rows: Any) -> Any:
    """The sums of two tuples of float vectors, one by one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = ([builder.extract_value(each, row) for each in args] for row in range(len(rows)))
        return context.make_tuple(builder, rows, [builder.fadd(*pair) for pair in pairs])

    return rows(rows, rows), generate


@intrinsic(prefer_literal=True)
def splat(typing: Any, number: Any, lanes: Any) -> Any:
    """`number` in each of `lanes` lanes, which is a constant, or a vector whose type to take."""
    if isinstance(lanes, types.IntegerLiteral):
        vector = VectorType(types.unliteral(number), lanes.literal_value)
    elif not isinstance(vector := lanes, VectorType):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(context, builder, args[0], number, vector)

    return vector(number, lanes), generate


@intrinsic(prefer_literal=True)
def zeros_in_registers(typing: Any, count: Any, array: Any, at_most: Any) -> Any:
    """Zeros of the array's type that fill `count` registers. Both numbers are constants."""
    if not all(isinstance(each, types.IntegerLiteral) for each in (count, at_most)):
        return None
    lanes = count.literal_value * doubles_per_register() * 64 // array.dtype.bitwidth
    vector = VectorType(array.dtype, min(lanes, at_most.literal_value))
    return vector(count, array, at_most), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def keep_rolled(typing: Any) -> Any:
    """Keep LLVM from unrolling the loop around this call, which only costs if the loop is short."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        nothing = builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        nothing.attributes.add("convergent")  # such a call may not be copied into a remainder

    return types.void(), generate


@intrinsic
def select(typing: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Lane i of `if_set` where bit i of `mask` is set, else of `if_clear`. One may be a number."""
    vector = _vector_among(if_set, if_clear)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.cast(builder, args[0], mask, _mask_type(vector))
        bits = builder.bitcast(word, ir.VectorType(ir.IntType(1), vector.lanes))
        return builder.select(bits, *_widen_all(context, builder, args[1:], signature.args[1:]))

    return vector(mask, if_set, if_clear), generate


@intrinsic
def fma(typing: Any, factor: Any, other_factor: Any, addend: Any) -> Any:
    """factor * other_factor + addend, in one instruction where the processor has it."""
    vector = _vector_among(factor, other_factor, addend)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "fmuladd", _widen_all(context, builder, args, signature.args))

    return vector(factor, other_factor, addend), generate


@intrinsic
def add_where(typing: Any, mask: Any, total: Any, addend: Any) -> Any:
    """The float64 vector `total`, plus a finite `addend` in the lanes whose bit of `mask` is set.

    Without AVX-512's masks, a table that turns each byte into eight factors beats `select`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.cast(builder, args[0], mask, _mask_type(total))
        old, added = _widen_all(context, builder, args[1:], signature.args[1:])
        if doubles_per_register() == 8:
            bits = builder.bitcast(word, ir.VectorType(ir.IntType(1), total.lanes))
            return builder.select(bits, builder.fadd(old, added), old)
        table, parts = _factors_of_bytes(builder.module), []
        word = context.cast(builder, args[0], mask, types.uint64)  # an address takes it as signed
        for first in range(0, total.lanes, 8):
            byte = builder.and_(builder.lshr(word, word.type(first)), word.type(255))
            parts.append(builder.load(builder.gep(table, [word.type(0), byte])))
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [
                shuffle(builder, parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)
            ]
        return call_llvm(builder, "fmuladd", [parts[0], added, old])

    return total(mask, total, addend), generate


def _factors_of_bytes(module: Any) -> Any:
    """The module's table of each byte's bits, as vectors of 0.0 and 1.0."""
    if (name := "factors_of_bytes") not in module.globals:
        row = ir.VectorType(ir.DoubleType(), 8)
        table = ir.GlobalVariable(module, ir.ArrayType(row, 256), name)
        rows = [row([float(byte >> bit & 1) for bit in range(8)]) for byte in range(256)]
        table.initializer, table.global_constant = table.value_type(rows), True
        table.linkage = "internal"
    return module.globals[name]


@intrinsic
def transpose(typing: Any, rows: Any) -> Any:
    """The columns of a tuple of vectors. Its length is a power of two that divides their lanes."""
    size, lanes = len(rows), rows.dtype.lanes
    columns = types.UniTuple(VectorType(rows.dtype.dtype, size), lanes)

    def of_square(builder: Any, vectors: list[Any]) -> list[Any]:
        for step in (1 << power for power in range(size.bit_length() - 1)):
            # Swap the off-diagonal step-by-step blocks in each square of twice that size.
            low = [size + lane - step if lane & step else lane for lane in range(size)]
            for row in (row for row in range(size) if not row & step):
                pair = vectors[row], vectors[row + step]
                vectors[row] = shuffle(builder, *pair, low)
                vectors[row + step] = shuffle(builder, *pair, [lane + step for lane in low])
        return vectors

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole, found = [builder.extract_value(args[0], row) for row in range(size)], []
        for picks in (list(range(first, first + size)) for first in range(0, lanes, size)):
            found += of_square(builder, [shuffle(builder, row, row, picks) for row in whole])
        return context.make_tuple(builder, columns, found)

    return columns(rows), generate


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start fetching an element into the cache. An offset out of bounds is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        flags = map(ir.IntType(32), (0, 2, 1))  # to read, in the second-level cache, data
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *flags])

    return types.void(array, types.intp), generate


@intrinsic
def count_set_bits(typing: Any, mask: Any) -> Any:
    """The number of bits that are set in an int64."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def lowest_set_bit(typing: Any, mask: Any) -> Any:
    """The position of the lowest set bit of an int64 that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


def _mask_type(vector: VectorType) -> Any:
    return types.Integer.from_bitwidth(vector.lanes, signed=False)


def _define(function: Any, generate: Callable[..., Any], result: Callable[..., Any]) -> None:
    """Teach Numba the binary operator `function` for vectors."""

    @type_callable(function)
    def infer(context: Any) -> Any:
        def result_type(first: Any, second: Any) -> Any:
            vector = _vector_among(first, second)
            return None if vector is None else result(vector)

        return result_type

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _vector_among(*signature.args)
        return generate(builder, vector, *_widen_all(context, builder, args, signature.args))


def _define_arithmetic(name: str, on_floats: str | None, on_integers: str | None) -> None:
    def generate(builder: Any, vector: VectorType, first: Any, second: Any) -> Any:
        instruction = on_floats if isinstance(vector.dtype, types.Float) else on_integers
        if instruction is None:
            raise TypeError(f"{vector} has no operator {name}.")
        return getattr(builder, instruction)(first, second)

    for spelling in (f"__{name}__", f"__i{name}__"):
        _define(getattr(operator, spelling), generate, lambda vector: vector)


def _define_comparison(function: Any, symbol: str) -> None:
    def generate(builder: Any, vector: VectorType, first: Any, second: Any) -> Any:
        if isinstance(vector.dtype, types.Float):
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned
        return builder.bitcast(compare(symbol, first, second), ir.IntType(vector.lanes))

    _define(function, generate, _mask_type)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", None)
_define_arithmetic("and", None, "and_")
_define_arithmetic("or", None, "or_")
_define_arithmetic("xor", None, "xor")
_define_arithmetic("lshift", None, "shl")
_define_arithmetic("rshift", None, "lshr")
_define_comparison(operator.le, "<=")
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
