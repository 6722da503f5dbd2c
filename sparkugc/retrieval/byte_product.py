"""A product of 8-bit vectors, compared with a floor without leaving the processor's registers.

It does four times the multiplications of a single-precision product in each cycle. No array library
offers that on processors without VNNI, and numba's vectoriser does not find it, so the innermost
loop is spelt out in LLVM's vector types.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
# One call covers this many users and items: eight registers of sums, and room for the operands.
GROUP_USERS, GROUP_ITEMS = 4, 2 * LANES

I16, I32 = ir.IntType(16), ir.IntType(32)
WORDS, BYTES = ir.VectorType(I16, LANES), ir.VectorType(ir.IntType(8), 2 * LANES)


@intrinsic  # type: ignore[untyped-decorator]
def reaching_floor(
    typing_context: Any,
    queries: Any,
    starts: Any,
    floors: Any,
    users: Any,
    place: Any,
    keys: Any,
    biases: Any,
    item: Any,
) -> Any:
    """For each of the users from `users[place]` on, a bit mask of the items from `item` on that reach its floor.

    An item reaches it if `start + query · key`, modulo 2^16, plus its bias is at least the floor.

    queries: (users, pairs) int32, two signed bytes and the same again
    keys: (items / GROUP_ITEMS, pairs, GROUP_ITEMS) int16, two bytes below 128
    starts, floors: (users,) int16. biases: (items,) int16
    """
    masks = types.UniTuple(types.uint32, GROUP_USERS)
    return masks(queries, starts, floors, users, types.intp, keys, biases, types.intp), _generate


def _generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    queries, starts, floors, chosen, place, keys, biases, item = (
        context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    )
    pairs = builder.extract_value(queries.shape, 1)
    has_avx2 = "+avx2" in context.codegen().magic_tuple()[2]
    users = [
        builder.load(builder.gep(chosen.data, [builder.add(place, place.type(offset))]))
        for offset in range(GROUP_USERS)
    ]
    halves = range(GROUP_ITEMS // LANES)

    def call(name: str, *operands: Any) -> Any:
        kind = ir.FunctionType(WORDS, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    def words_at(array: Any, first: Any, half: int) -> Any:
        words = builder.gep(
            builder.bitcast(array.data, I16.as_pointer()), [builder.add(first, first.type(half * LANES))]
        )
        return builder.load(builder.bitcast(words, WORDS.as_pointer()), align=2)

    def repeated(array: Any, place: Any) -> Any:
        value = builder.load(builder.gep(array.data, [place]))
        count = LANES * 16 // value.type.width
        vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
        return builder.bitcast(builder.shuffle_vector(vector, vector, ir.VectorType(I32, count)(None)), WORDS)

    def multiply_pairs(key: Any, query: Any) -> Any:
        """In each word, the sum of the products of its two bytes."""
        if has_avx2:
            return call("llvm.x86.avx2.pmadd.ub.sw", builder.bitcast(key, BYTES), builder.bitcast(query, BYTES))
        byte = WORDS([8] * LANES)
        low = builder.mul(builder.and_(key, WORDS([255] * LANES)), builder.ashr(builder.shl(query, byte), byte))
        return builder.add(low, builder.mul(builder.lshr(key, byte), builder.ashr(query, byte)))

    sums = [[cgutils.alloca_once_value(builder, repeated(starts, row)) for _ in halves] for row in users]
    with cgutils.for_range(builder, pairs) as loop:
        first = builder.add(builder.mul(item, pairs), builder.mul(loop.index, item.type(GROUP_ITEMS)))
        key_words = [words_at(keys, first, half) for half in halves]
        for row, totals in zip(users, sums, strict=True):
            query = repeated(queries, builder.add(builder.mul(row, pairs), loop.index))
            for key, total in zip(key_words, totals, strict=True):
                builder.store(builder.add(builder.load(total), multiply_pairs(key, query)), total)

    masks = []
    every_lane = ir.VectorType(I32, GROUP_ITEMS)(list(range(GROUP_ITEMS)))
    for row, totals in zip(users, sums, strict=True):
        scores = [
            call("llvm.sadd.sat.v16i16", builder.load(totals[half]), words_at(biases, item, half)) for half in halves
        ]
        reached = [builder.icmp_signed(">=", score, repeated(floors, row)) for score in scores]
        masks.append(builder.bitcast(builder.shuffle_vector(*reached, every_lane), I32))
    return context.make_tuple(builder, signature.return_type, masks)
