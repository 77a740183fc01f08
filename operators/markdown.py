"""Markdown made from names and values that come from data."""

import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(plain, row))} |" for row in (header, *rows))
    return [head, "|---" * len(header) + "|", *body]


def plain(value: object) -> str:
    """Names come from data, so they must not become Markdown or HTML. An underscore inside a word is harmless."""
    text = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value)).split())
    return re.sub(r"([\\`*|<>&~$]|(?<![^\W_])_|\](?=[(\[:]))", r"\\\1", text)
