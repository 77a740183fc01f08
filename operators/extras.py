"""Optional packages, each installed by an extra of rollmill's."""

from importlib.util import find_spec

from .errors import UsageError


def require(*packages: str, extra: str, purpose: str) -> None:
    """Refuse `purpose` with the install command, unless every top-level package is there. Nothing is imported."""
    if not all(find_spec(package) for package in packages):
        raise UsageError(f"{purpose} needs more packages. Install them with: pip install 'rollmill[{extra}]'")
