"""The median distance between rows, the usual heuristic for a bandwidth."""

from torch import Tensor

from pdavi_fast.backends.protocol import MedianDistance
from pdavi_fast.backends.torch import median
from pdavi_fast.ops import checks
from pdavi_fast.ops.operator import Operator


def median_distance(x: Tensor, y: Tensor | None = None) -> Tensor:
    """Compute the median Euclidean distance between distinct rows: exactly up to 4,096 rows, and within 1% beyond.

    Args:
        x: (n, d).
        y: (m, d), concatenated with `x`.

    Returns:
        A scalar with no gradient.

    Example:
        >>> median_distance(torch.tensor([[0.0], [1.0], [4.0]]))
        tensor(3.)
    """
    if y is None:
        checks.check_matrix("x", x)
    else:
        x, y = checks.check_matrix_pair(x, "y", y)
    row_count = x.shape[0] + (0 if y is None else y.shape[0])
    if row_count < 2:
        raise ValueError(f"a distance needs two rows, but {'x has' if y is None else 'x and y have'} {row_count}")
    return _median_operator(MedianDistance(x.detach(), None if y is None else y.detach()))


_median_operator = Operator(MedianDistance, compute=median.compute_median_distance)
