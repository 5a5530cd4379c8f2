"""Noticing that one class has flowed into another, because they share a cluster."""

from torch import Tensor

LEAST_SHARE = 0.2  # of a class's rows
STANDARD_ERRORS = 3  # of a sign test on the rows that leave and join; more than two, since every class is tried


def drained_share(before: Tensor, after: Tensor, present: Tensor) -> float:
    """The largest share of its rows that a present class has clearly lost between two labellings, or 0.

    Emptying absent classes is what adaptation is for, so a smaller loss than theirs does not count.
    """
    classes, moved = len(present), before != after
    sizes, left, joined = (labels.bincount(minlength=classes) for labels in (before, before[moved], after[moved]))
    lost = left - joined
    shares = lost / sizes.clamp(min=1)
    clear = (shares >= LEAST_SHARE) & (lost >= STANDARD_ERRORS * (left + joined).sqrt())
    return float(shares.where(present & clear & (lost > left[~present].sum()), 0).max())
