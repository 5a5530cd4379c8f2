"""Writes generated tables into the manual's pages."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [columns, ["---"] * len(columns), *rows])


def fill_page(page: Path, sections: dict[str, str]) -> None:
    """Replace what stands between each `<!-- name -->` and the next `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, content in sections.items():
        before, after = re.split(rf"<!-- {name} -->.*?<!-- end -->", text, flags=re.DOTALL)
        text = f"{before}<!-- {name} -->\n{content}\n<!-- end -->{after}"
    page.write_text(text, encoding="utf-8")
