"""YAML as plain values that remember their lines, with `${VARIABLES}` filled in."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from .kinds import TEXT_KEYS

LARGEST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 100_000, 32
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_BARE_VARIABLE = re.compile(r"(?:^|/)\$([A-Z_][A-Z0-9_]*)(?=/|$)")
_FENCE = re.compile(r"^```\w*", re.MULTILINE)
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,30}|[1-9]\d{0,2}(_\d{3}){1,9})")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_AMBIGUOUS = {"yes": "true", "on": "true", "no": "false", "off": "false"}  # In YAML 1.1 they mean these.


@dataclass(frozen=True)
class Value:
    content: dict[str, Value] | list[Value] | Any
    where: str  # The file and line.
    text: str | None = None  # A scalar as it was typed.

    @classmethod
    def of(cls, plain: object, where: str) -> Value:
        if isinstance(plain, Mapping):
            return cls({key: cls.of(item, where) for key, item in plain.items()}, where)
        if isinstance(plain, list):
            return cls([cls.of(item, where) for item in plain], where)
        return cls(plain, where)

    def plain(self, *, as_typed: bool = False) -> Any:
        if isinstance(self.content, dict):
            return {key: item.plain(as_typed=as_typed) for key, item in self.content.items()}
        if isinstance(self.content, list):
            return [item.plain(as_typed=as_typed) for item in self.content]
        if as_typed and self.text:
            return self.text
        return self.content

    def items(self) -> list[Value]:
        """Its members if it is a list, and otherwise just itself."""
        if isinstance(self.content, list):
            return self.content
        return [self]

    def entries(
        self, what: str, known: Collection[str], synonyms: Mapping[str, str], ignoring: str | None = None
    ) -> dict[str, Value]:
        """A mapping by valid keys. `on-error` is read as `on_error`."""
        if self.content is None:
            return {}
        if not isinstance(self.content, dict):
            raise self.error(f"expected {what} to hold `key: value` lines, with a space after each colon.")
        entries: dict[str, Value] = {}
        for typed, item in self.content.items():
            if ignoring and str(typed).startswith(ignoring):
                continue
            key = str(typed).replace("-", "_")
            if key not in known:
                key = synonyms.get(key, key)
            if key not in known:
                spellings = [*known, *(synonym for synonym, meaning in synonyms.items() if meaning in known)]
                [nearest] = difflib.get_close_matches(key.lower(), spellings, n=1, cutoff=0)
                raise item.error(f"{what} has no key `{typed}`. Did you mean `{nearest}`? It takes {', '.join(known)}.")
            if key in entries:
                raise item.error(f"`{key}` is given twice, first at {entries[key].where}. Remove one.")
            entries[key] = item
        return entries

    def refuse_ambiguous_words(self) -> None:
        """Check a value whose type only its receiver knows, to which the text `no` would be true."""
        if isinstance(self.content, dict):
            for member in self.content.values():
                member.refuse_ambiguous_words()
        elif isinstance(self.content, list):
            for member in self.content:
                member.refuse_ambiguous_words()
        elif self.text == "None" or (self.text or "").lower() in _AMBIGUOUS:
            meant = _AMBIGUOUS.get(str(self.text).lower(), "null")
            raise self.error(f'`{self.text}` is ambiguous here. Write {meant}, or "{self.text}" for the text.')

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")


def read(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the job file {path}: {error.strerror}. Check the path.") from error
    return parse(data, path, "job", "List what to do under `steps`.")


def parse(data: bytes, path: object, what: str, advice: str) -> Value:
    """One document that holds `what`, such as a job. `advice` is for a file with none, or several."""
    if len(data) > LARGEST_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, so it is no {what} file. Check the path.")
    try:
        roots = [root for root in _documents(_Loader(data, what)) if root.value]
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        raise UsageError(f"{path}, line {_line_of(error)}: not YAML ({error.problem}). {_advice(error)}") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path}: expected UTF-8 text, found {error.reason} at position {error.position}. Check the path, and "
            "save the file as UTF-8."
        ) from None
    if len(roots) != 1:
        found = f"{len(roots)} documents, parted by ---" if roots else "nothing"
        raise UsageError(f"{path}: expected one {what}, found {found}. {advice}")
    return _Builder(path).build(roots[0], 0)


def _documents(loader: _Loader) -> Iterator[Any]:
    while loader.check_node():
        yield loader.get_node()


def _line_of(error: yaml.MarkedYAMLError) -> int:
    mark = error.problem_mark
    if "simple key" in (error.context or ""):  # A missing colon shows only on the next line.
        mark = error.context_mark
    return mark.line + 1 if mark else 1


def _advice(error: yaml.MarkedYAMLError) -> str:
    problem = f"{error.context} {error.problem}"
    if "alias" in problem or "a tag" in problem:
        return "Put quotes around text that starts with * or !."
    if "'\\t'" in problem:
        return "Indent with spaces."
    return "Check the indentation and the quotes."


class _Loader(yaml.BaseLoader):
    """Parses YAML without tags, so a file cannot make objects, and `where: !success` is not read as no condition."""

    def __init__(self, data: bytes, what: str) -> None:
        super().__init__(data)
        self.what = what
        self.depth = 0
        # The syntax of job files allows no-break spaces and a Markdown fence, which come with a pasted example.
        self.buffer: str = _FENCE.sub("", self.buffer.replace("\xa0", " "))

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise yaml.MarkedYAMLError(problem=f"nested more than {_DEEPEST} deep", problem_mark=self.get_mark())
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None):
            raise yaml.MarkedYAMLError(problem=f"a {self.what} file cannot have a tag", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Builder:
    def __init__(self, path: object) -> None:
        self._path, self._count = path, 0

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def build(self, node: yaml.Node, depth: int, key: yaml.Node | None = None) -> Value:
        where = self._where(key or node)
        self._count += 1
        if self._count > _MOST_VALUES or depth > _DEEPEST:
            raise UsageError(f"{where}: its aliases expand past {_MOST_VALUES:,} values or {_DEEPEST} levels.")
        if isinstance(node, yaml.SequenceNode):
            return Value([self.build(item, depth + 1) for item in node.value], where)
        if isinstance(node, yaml.MappingNode):
            return Value(self._mapping(node, depth), where)
        style, is_secret = getattr(node, "style", None), key is not None and key.value in TEXT_KEYS
        if style != "'":
            _refuse_other_variables(node.value, where, is_secret)
        text = _VARIABLE.sub(lambda match: _substitute(match, where), node.value)
        if style or is_secret:
            return Value(text, where)
        if text[:1] in ("“", "‘") and text[-1:] in ("”", "’"):
            raise UsageError(f"{where}: expected straight quotes, found curly ones. Type them again.")
        return Value(_scalar(text), where, text)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Value]:
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, item in node.value:
            if not isinstance(key.value, str):
                raise UsageError(f"{self._where(key)}: expected a name before the colon.")
            value = self.build(item, depth + 1, key)
            if key.value in own:
                raise value.error(f"`{key.value}` is given twice, first at {own[key.value].where}. Remove one.")
            if key.value != "<<":
                own[key.value] = value
                continue
            for part in value.items():
                if not isinstance(part.content, dict):
                    raise value.error("expected `<<` to name a mapping, as in `<<: *defaults`.")
                merged = part.content | merged
        return merged | own


def _refuse_other_variables(text: str, where: str, is_secret: bool) -> None:
    """Refuse `$CORPUS`, which would make a folder of that name. A password may look like anything."""
    bare = _BARE_VARIABLE.search(text)
    if bare and (not is_secret or bare[1] in os.environ):
        raise UsageError(f"{where}: write ${{{bare[1]}}} for the variable, or put the text in single quotes.")
    if "${" in _VARIABLE.sub("", text) and not is_secret:
        raise UsageError(f"{where}: expected a variable as ${{NAME}} or ${{NAME:-VALUE}}, or text in single quotes.")


def _substitute(match: re.Match[str], where: str) -> str:
    escaped, name, default = match.groups()
    if escaped:
        return match[0][1:]
    if value := os.environ.get(name):
        return value
    if default is None:
        raise UsageError(f"{where}: the variable {name} is not set. Set it, or give a default: ${{{name}:-VALUE}}.")
    return default


def _scalar(text: str) -> object:
    """As YAML 1.2 reads it: `no`, `1:30`, `007` and `2024-05-01` stay text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)
