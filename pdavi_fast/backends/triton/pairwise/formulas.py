"""The kernel families of `pdavi_fast.kernel_spec` in Triton. No other file of this package names one."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import math

import triton
import triton.language as tl

# These kinds are f(t) = 2^(-factor · t). Doubling t squares f, which `mixture` uses to save exponentials.
EXPONENT_FACTORS = {"gaussian": 0.5 / math.log(2), "laplace": 1 / math.log(2)}


@triton.jit
def compute_value_and_derivative(t, KIND: tl.constexpr):
    """Return f(t) and f′(t) for a kind that is not in `EXPONENT_FACTORS`."""
    if KIND == "imq":
        value = tl.rsqrt(1 + t)
        derivative = value * value * value * -0.5
    elif KIND == "cauchy":
        root = tl.rsqrt(1 + t)  # one instruction, where a division takes several
        value = root * root
        derivative = -value * value
    elif KIND == "energy":
        value, derivative = -t, tl.full(t.shape, -1, t.dtype)
    else:
        tl.static_assert(KIND == "polynomial")
        square = (1 + t) * (1 + t)
        value, derivative = square * (1 + t), 3 * square
    return value, derivative
