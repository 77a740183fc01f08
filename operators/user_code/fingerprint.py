"""Telling whether the user's code is what a run began with: the same instructions and values, in any process."""

from __future__ import annotations

import argparse
import contextlib
import copyreg
import dis
import inspect
import os
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, MappingView
from functools import cached_property, partial
from itertools import accumulate, pairwise
from types import CodeType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from .loading import hide_secrets, named_arguments

OVERRIDE = "rollmill_fingerprint"
_MAX_DEPTH = 60
_SCALARS = (type(None), bool, float, complex)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_MEMBER_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_GLOBAL_LOADS, *_MEMBER_LOADS, "LOAD_DEREF")
_NAMESPACES = (ModuleType, SimpleNamespace, argparse.Namespace)
# Reached by `from random import choice` and the like. Their state is no part of the user's code.
_OF_THE_PROCESS = (os.environ, vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")

_running: dict[object, dict[int, tuple[object, str]]] = {}  # For each job, its code and fingerprints by `id`.
_origins: dict[str, str] = {}  # For each state that a job left some code in, the fingerprint that it began with.


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """For the length of a job. What the job itself does to counters and caches then makes no other code of them."""
    job = object()
    _running[job] = {}
    try:
        yield
    finally:
        for code, before in list(_running.pop(job).values()):  # Jobs in other threads add to it.
            if _declared(code) is None:
                _origins[_digest(code)] = before


def fingerprint(code: object) -> str:
    """A short digest of a callable or an argument, with all that it holds and refers to, other than secrets."""
    declared = _declared(code)
    if declared is not None:
        return declared
    jobs = list(_running.values())
    for known in jobs:
        if id(code) in known:
            return known[id(code)][1]
    digest = _digest(code)
    digest = _origins.get(digest, digest)
    if jobs:
        jobs[-1][id(code)] = code, digest
    return digest


def _declared(code: object) -> str | None:
    for holder in (code, getattr(code, "__self__", None)):
        declared = getattr(holder, OVERRIDE, None)
        if isinstance(declared, str):
            return declared
    return None


def _digest(code: object) -> str:
    return _Walk().digest(code).hex()[:12]


def _is_library(module: str | None) -> bool:
    """Installed code counts by its name, so that an upgrade stops no run."""
    if module is None or module == "__main__":
        return False
    if module.partition(".")[0] in ("rollmill", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or "dist-packages" in file


class _Names:
    """The names in some code, with those of the functions inside it."""

    def __init__(self, code: CodeType) -> None:
        self.globals: set[str] = set()  # That it reads.
        self.used: set[str] = set()
        self.passed: set[str] = set()  # Variables and attributes that it uses other than by naming a member.
        self._add(code)

    def _add(self, code: CodeType) -> None:
        self.used.update(code.co_names)
        instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        for instruction, following in pairwise(instructions):
            if instruction.opname in _GLOBAL_LOADS:
                self.globals.add(instruction.argval)
            if instruction.opname in _LOADS and following.opname not in _MEMBER_LOADS:
                self.passed.add(instruction.argval)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._add(inner)

    def used_part(self, name: str, value: object, depth: int = 3) -> object:
        """Of a module or of parsed arguments, only the members that the code can reach."""
        if not depth or not isinstance(value, _NAMESPACES):
            return value
        if isinstance(value, ModuleType):
            if _is_library(value.__name__):
                return value
        elif name in self.passed:
            return value
        members = {key: self.used_part(key, item, depth - 1) for key, item in vars(value).items() if key in self.used}
        return members or value


class _Walk:
    """Digests what is reachable from a value. Addresses, line numbers, files and the order of sets play no part."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str], tuple[object, bytes]] = {}  # Holds each value, so that its id is not reused.
        self._depth = 0

    def digest(self, value: object, name: str = "") -> bytes:
        """`name` is what the value is called, which tells a secret."""
        if type(value) is str:
            return xxhash.xxh3_128_digest(ascii(hide_secrets(value, name)).encode())
        if type(value) is int:
            return xxhash.xxh3_128_digest(hex(value).encode())  # Unlike `repr`, it takes any size.
        if type(value) in _SCALARS:
            return xxhash.xxh3_128_digest(repr(value).encode())
        key = id(value), name
        if key not in self._seen:
            kind = type(value).__name__.encode()
            self._seen[key] = value, kind  # What a cycle finds.
            digest = xxhash.xxh3_128(kind)
            self._depth += 1
            if self._depth < _MAX_DEPTH:
                for part in self._parts(value, name):
                    digest.update(part)
            self._depth -= 1
            self._seen[key] = value, digest.digest()
        return self._seen[key][1]

    def _parts(self, value: Any, name: str) -> Iterable[bytes]:
        if type(value) in (list, tuple) or isinstance(value, MappingView):
            return (self.digest(item, name) for item in value)
        if isinstance(value, set | frozenset):
            return sorted(self.digest(item, name) for item in value)
        if type(value) in (dict, MappingProxyType):
            return self._members(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return [self.digest(bytes(value).decode("latin-1"), name)]
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return [f"{value.dtype}{value.shape}".encode(), value.tobytes()]
        if isinstance(value, ModuleType):
            return [value.__name__.encode()]
        if any(value is shared for shared in _OF_THE_PROCESS):
            return []
        contents: list[object] = []
        with contextlib.suppress(Exception):  # A lock or a socket has no state to tell, and counts by its type.
            contents.extend(self._contents(value))
        return map(self.digest, contents)

    def _members(self, members: Mapping[Any, object]) -> list[bytes]:
        pairs = sorted(((self.digest(key), key) for key in list(members)), key=lambda pair: pair[0])
        parts = []
        for digest, key in pairs:
            name = ""
            if isinstance(key, str):
                name = key
            parts.append(digest + self.digest(members[key], name))
        return parts

    def _contents(self, value: Any) -> Iterator[object]:
        declared = getattr(value, "__dict__", {}).get(OVERRIDE)
        if declared is not None:
            yield declared
        elif isinstance(value, FunctionType):
            yield from _function_contents(value)
        elif isinstance(value, CodeType):
            yield value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            yield [(each.opname, each.argval) for each in dis.get_instructions(value) if each.opname != "NOP"]
        elif isinstance(value, type):
            yield from _class_contents(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield value.func
            yield [{name: argument} for name, argument in named_arguments(value)]
            yield value.keywords
        elif isinstance(value, GeneratorType):
            yield from (value.gi_code, inspect.getgeneratorlocals(value))
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
            yield value.__wrapped__
        elif hasattr(type(value), "detach") and hasattr(type(value), "cpu"):  # A tensor's pickle holds an address.
            yield from (str(value.dtype), value.detach().cpu().double().numpy())
        else:
            yield from _object_contents(value)


def _function_contents(function: FunctionType) -> Iterator[object]:
    code = function.__code__
    names = _Names(code)
    read = names.globals
    if _is_library(function.__globals__.get("__name__")):
        yield from (function.__module__, function.__qualname__)
        if "<" not in code.co_qualname:
            return
        read = set()  # A library's closure or lambda may hold the user's values, but its globals do not.
    variables = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    variables.pop("__file__", None)
    parameters = code.co_varnames[: code.co_argcount]
    yield code
    yield {name: names.used_part(name, value) for name, value in variables.items()}
    yield dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    yield function.__kwdefaults__
    yield vars(function)


def _class_contents(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    if _is_library(kind.__module__):
        yield _home_of(kind.__module__, kind.__qualname__)
        if "<" not in kind.__qualname__:  # A class that a library's function made may hold the user's values.
            return
    yield kind.__bases__
    hidden = ("__", "_abc_")
    members = {name: item for name, item in vars(kind).items() if callable(item) or not name.startswith(hidden)}
    if type(members.get("metadata")) is dict:
        # Before Gymnasium 1.4, making a vector environment writes this key into the class of its members.
        members["metadata"] = {key: item for key, item in members["metadata"].items() if key != "autoreset_mode"}
    yield members


def _home_of(module: str, qualname: str) -> str:
    """The outermost package that offers a library's object, which an upgrade may move about inside that package.

    The name alone would not do: each of a package's modules may have a class `Env`.
    """
    name = qualname.partition(".")[0]

    def offered_by(package: str) -> object:
        return getattr(sys.modules.get(package), "__dict__", {}).get(name)

    found = offered_by(module)
    for package in accumulate(module.split("."), "{}.{}".format):
        if found is not None and offered_by(package) is found:
            return package
    return module


def _object_contents(value: object) -> Iterator[object]:
    """What a copy of it would be made from. Nothing is pickled."""
    yield type(value)
    try:
        reduce = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))
        recipe: Any = reduce(value)
    except Exception:
        recipe = (vars(value),)
    if isinstance(recipe, str):  # A global's name, as that of a native function.
        yield from (recipe, _home_of(getattr(value, "__module__", None) or "", recipe))
        return
    yield from recipe[:3]
    items, members = (*recipe[3:5], None, None)[:2]
    yield list(items or ())
    yield dict(members or ())
