"""Seeded inputs and their rank-order reduction, from plain torch operations on any device.

Operations go by their names in `ReduceOp`. torch computes little on unsigned types, so integers are
handled as the signed type of the same width.
"""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = {torch.complex64: torch.float32, torch.complex128: torch.float64}
DTYPES = (*FLOATS, *SIGNED, *UNSIGNED, torch.bool, *COMPLEX)

ARITHMETIC = ("SUM", "AVG", "PRODUCT", "MIN", "MAX")
BITWISE = ("BAND", "BOR", "BXOR")

_SIGNED_OF_WIDTH = {dtype.itemsize: dtype for dtype in SIGNED}
_AS_LOGIC = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"}
_COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    # A tie keeps the earlier rank's value, and a NaN on either side stays.
    "MIN": lambda a, b: torch.where((b < a) | (b != b), b, a),
    "MAX": lambda a, b: torch.where((b > a) | (b != b), b, a),
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_WINDOW_STEP = 1009


def ops_of(dtype):
    if dtype in COMPLEX:
        return ("SUM", "AVG")
    if dtype in FLOATS:
        return ARITHMETIC
    return tuple(op for op in ARITHMETIC + BITWISE if (dtype, op) != (torch.bool, "AVG"))


def bits(tensor):
    """The same memory as signed integers; a complex element becomes two."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_SIGNED_OF_WIDTH[real.element_size()])


def make_inputs(seed, size, count, dtype, device):
    """Every rank's input. They overlap in memory, so that 8 cost as much as one: copy to write."""
    source = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    if dtype == torch.bool:
        # Each element has its own odds, or AND and OR of 8 ranks would be all but constant.
        odds = torch.rand(count, **source)
        return [torch.rand(count, **source) < odds for _ in range(size)]
    total = count + size * _WINDOW_STEP
    if dtype in FLOATS or dtype in COMPLEX:
        real = COMPLEX.get(dtype, dtype)
        wide = torch.promote_types(real, torch.float32)
        normal = torch.randn(total * (dtype.itemsize // real.itemsize), dtype=wide, **source)
        # Cubes spread the exponents, so the order of a sum shows in its last bits.
        values = (normal * normal).mul_(normal).to(real).view(dtype)
    else:
        values = torch.randint(256, (total * dtype.itemsize,), dtype=torch.uint8, **source)
        values = values.view(dtype)
    return [values[rank * _WINDOW_STEP :][:count] for rank in range(size)]


def reduce(inputs, op="SUM"):
    """What an all-reduce of `inputs`, one a rank, must give."""
    dtype, size = inputs[0].dtype, len(inputs)
    if size == 1:
        return bits(inputs[0]).clone().view(-1).view(dtype).view(inputs[0].shape)
    if dtype in COMPLEX:
        return torch.view_as_complex(reduce([torch.view_as_real(x) for x in inputs], op))
    if dtype in FLOATS:
        total = _fold((x.to(torch.promote_types(dtype, torch.float32)) for x in inputs), op)
        if op == "AVG":
            # On CUDA, torch divides by a Python number by multiplying with its reciprocal.
            total = total / torch.full_like(total, size)
        return total.to(dtype)
    if dtype == torch.bool:
        return _fold(map(bits, inputs), _AS_LOGIC.get(op, op)).view(dtype)
    if dtype in UNSIGNED and op in ("MIN", "MAX"):
        top = torch.iinfo(bits(inputs[0]).dtype).min  # flipping it maps unsigned order to signed
        return (_fold((bits(x) ^ top for x in inputs), op) ^ top).view(dtype)
    total = _fold(map(bits, inputs), op)
    if op == "AVG":
        total = _divide(total, size, unsigned=dtype in UNSIGNED)
    return total.view(dtype)


def _fold(values, op):
    total = next(values)
    for value in values:
        total = _COMBINE[op](total, value)
    return total


def _divide(total, size, unsigned):
    divisor = torch.full_like(total, size)
    if not unsigned:
        return torch.div(total, divisor, rounding_mode="trunc")
    # Half of an unsigned value fits the signed type. The remainder is then below 2 * size.
    half = (total >> 1) & torch.iinfo(total.dtype).max
    quotient = torch.div(half, divisor, rounding_mode="trunc") * 2
    return quotient + (total - quotient * size >= size).to(total.dtype)


def wrong_elements(got, expected):
    """A flat mask of the elements whose bits differ. Any NaN equals any NaN."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.is_complex():
        parts = wrong_elements(torch.view_as_real(got), torch.view_as_real(expected))
        return parts.view(-1, 2).any(1)
    wrong = bits(got) != bits(expected)
    if got.is_floating_point():
        wrong &= (got == got) | (expected == expected)
    return wrong.reshape(-1)


def difference(got, expected):
    """None if the two are equal bit for bit; otherwise where and how they differ."""
    got = got.detach()
    wrong = wrong_elements(got, expected)
    if not wrong.any():
        return None
    where = wrong.nonzero().view(-1).cpu()
    first = int(where[0])

    def show(tensor):
        value = tensor.cpu().reshape(-1)[first : first + 1].clone()
        return f"{value.item()!r} (0x{bits(value).numpy().tobytes()[::-1].hex()})"

    return (
        f"{len(where)} of {got.numel()} wrong, at {where[:6].tolist()} up to {int(where[-1])}; "
        f"[{first}], byte {first * got.element_size()}, is {show(got)}, expected {show(expected)}"
    )
