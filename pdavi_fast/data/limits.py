"""The largest inputs that are taken. Each is checked before memory is spent on it."""

from pdavi_fast.errors import InputError

LIMITS = {
    "features a row": 1 << 21,  # hashed text has 2^20, and LIBSVM's news20 has 1.4 million
    "classes": 25_000,  # ImageNet-21k has 21,841
    "pixels": 178_956_970,  # Pillow's own
    "times the length in one direction as in the other": 1000,  # a backbone enlarges the short side
}


def check_limit(name: object, count: int, unit: str) -> None:
    if count > LIMITS[unit]:
        raise InputError(f"{name}: has {count:,} {unit}, and the limit is {LIMITS[unit]:,}")
