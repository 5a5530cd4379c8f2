"""Progress bars: on a terminal only, from the first process only, and only for work that turns out to be long."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, *, show: bool = True, **options: Any) -> tqdm:
    wanted = show and os.environ.get("RANK", "0") == "0"
    return tqdm(items, description, disable=None if wanted else True, leave=False, delay=0.3, **options)
