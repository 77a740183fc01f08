"""`optimize`: compact, rechunk and recompress shards, leaving ids, order and values as they are."""

from .job import optimize

__all__ = ["optimize"]
