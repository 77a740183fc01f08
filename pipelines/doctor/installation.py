"""What is installed on a machine, against what rollmill asks for and what the driver has."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from ..reports.checking import MachineCheck
from ..runtime.ray.preflight import this_build
from .findings import fault, ok, warning


@dataclass(frozen=True)
class Installation:
    build: str
    versions: dict[str, str]  # Of the packages that rollmill and its extras name.
    extras: dict[str, bool]  # Whether each is installed.
    unmet: list[str]

    @classmethod
    def here(cls) -> Installation:
        names = [name for name in metadata.metadata("rollmill").get_all("Provides-Extra", []) if name != "all"]
        extras = {name: all(map(_is_present, _requirements("rollmill", name))) for name in names}
        versions = {"python": platform.python_version()}
        unmet = {}
        for extra in ["", *(name for name in names if extras[name])]:
            for needed in _requirements("rollmill", extra):
                version = _version(needed.name)
                if version:
                    versions[needed.name] = version
                if not version or not needed.specifier.contains(version, prereleases=True):
                    unmet[needed.name] = f"{needed.name}{needed.specifier} (found {version or 'none'})"
        return cls(str(this_build()), versions, extras, list(unmet.values()))

    def checks(self, driver: Installation) -> Iterator[MachineCheck]:
        yield self._check_versions(driver)
        yield self._check_extras(driver)

    def _check_versions(self, driver: Installation) -> MachineCheck:
        if self.build != driver.build:
            return fault("versions", f"It has {self.build}, and the driver {driver.build}. Install the same on each.")
        if self.unmet:
            return fault("versions", f"rollmill needs {', '.join(self.unmet)}. Install it again, with pip.")
        others = [
            f"{name} {version} (the driver has {driver.versions[name]})"
            for name, version in self.versions.items()
            if driver.versions.get(name, version) != version
        ]
        if others:
            return warning("versions", f"It has {', '.join(others)}. Install the same on each, for the same results.")
        return ok("versions", f"{self.build}, Python {self.versions['python']}, Ray {self.versions['ray']}")

    def _check_extras(self, driver: Installation) -> MachineCheck:
        absent = [name for name, is_installed in self.extras.items() if not is_installed]
        wanted = ",".join(name for name in absent if driver.extras.get(name))
        if wanted:
            return warning("extras", f"It lacks some that the driver has. Run: pip install 'rollmill[{wanted}]'")
        found = ", ".join(name for name in self.extras if name not in absent) or "none"
        if absent:
            found += f"; not installed: {', '.join(absent)}"
        return ok("extras", found)


def _requirements(package: str, extra: str) -> list[Requirement]:
    """What a package needs on this machine, with one of its extras."""
    every = map(Requirement, metadata.requires(package) or ())
    return [each for each in every if not each.marker or each.marker.evaluate({"extra": extra})]


def _is_present(needed: Requirement) -> bool:
    if not _version(needed.name):
        return False
    return all(_version(inner.name) for extra in needed.extras for inner in _requirements(needed.name, extra))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
