"""Git LFS pointers, which a clone leaves where large files should be."""

from ..errors import bad_source


def refuse_lfs_pointer(location: object, head: bytes) -> None:
    """Raise if a file's first bytes show that it is a pointer."""
    if head.startswith(b"version https://git-lfs"):
        raise bad_source(location, "is a Git LFS pointer, not the data", "Run `git lfs pull` where it was cloned.")
