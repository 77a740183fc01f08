"""Shuffled batches whose bytes are fetched ahead, in few and large reads."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..errors import UsageError
from ..model.columns import Array
from ..options import whole_number
from ..units import parse_size
from .sampling.samples import ReadBatch, SampleBatch
from .stream_order import EpochOrder, Settings, WeightedGroup

Share: TypeAlias = tuple[int | None, int | None]  # Which of how many.

_Pool: TypeAlias = tuple[list[Array], ReadBatch]  # Batches of sample numbers, and what reads them.

_LARGEST_POOL = 2**20  # Samples.
_MANY_EPISODES = 2**20  # Among more, nearly every block of a pool lies in a shard of its own.


class Streamable(Protocol):
    """Numbered samples, of which neighbours lie together. `Samples` explains each method."""

    @property
    def is_local(self) -> bool: ...

    @property
    def episodes(self) -> int: ...

    def __len__(self) -> int: ...

    def bytes_each(self) -> float: ...

    def fingerprint(self) -> str: ...

    def groups(self) -> Mapping[str, tuple[Array, Array]]: ...

    def pool(self, numbers: Array, buffer: int) -> ReadBatch: ...


class Stream:
    """An epoch's batches, from `start` on. Once they have ended, iterating again gives the whole epoch."""

    def __init__(
        self,
        samples: Streamable,
        finish: Callable[[SampleBatch, int], Any],
        *,
        batch_size: int,
        seed: int,
        epoch: int,
        start: int,
        shuffle: bool,
        drop_last: bool,
        weights: Mapping[str, float] | None,
        buffer: int | str,
        rank: Share,
        worker: Share,
    ) -> None:
        """`finish` makes what is given out of a batch and its number of samples."""
        self._samples, self._finish = samples, finish
        self._buffer = parse_size(buffer)
        self._sources = _sources(samples, weights)
        if weights is not None:
            weights = {name: float(weight) for name, weight in weights.items()}
        own_rank, world_size = _part(rank, "rank", "world_size") or _torch_rank()
        self._settings = Settings(
            samples=len(samples),
            batch_size=whole_number("batch_size", batch_size, 1),
            pool_size=min(math.ceil(self._buffer / max(1, samples.bytes_each())), _LARGEST_POOL),
            seed=whole_number("seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            weights=weights,
            rank=own_rank,
            world_size=world_size,
            starts_small=samples.episodes > _MANY_EPISODES,
        )
        self._worker = _part(worker, "worker", "num_workers")
        self._epoch = whole_number("epoch", epoch)
        self._start = self._position = whole_number("start", start)
        self._has_run_in_worker = False
        if start > self._settings.batches:
            raise UsageError(f"Cannot start at batch {start:,}: an epoch has {self._settings.batches:,} for this rank.")
        _pass_for_torch_iterable()

    def __len__(self) -> int:
        """The batches that iterating gives. For a DataLoader, those of all its workers."""
        worker, workers = self._worker or (0, 1)
        return len(range(self._start + worker, self._settings.batches, workers))

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of another epoch, and begin at its start. Naming the current epoch changes nothing."""
        if whole_number("epoch", epoch) != self._epoch:
            self._epoch = int(epoch)
            self._start = self._position = 0

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that this object gave out, as plain JSON values."""
        return {"epoch": self._epoch, "position": self._position, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved place. The stream must have the same samples and settings."""
        # The pool's size depends on the stored size, which `optimize` may have changed since.
        identity = self._identity() | {"pool_size": state.get("pool_size", 0)}
        identity.pop("starts_small", None)  # The state decides, as earlier versions never did so.
        differences = [
            f"  {key}: saved {state.get(key)!r}, now {value!r}\n"
            for key, value in identity.items()
            if state.get(key) != value
        ]
        if differences:
            raise UsageError(
                f"The state was saved from another stream:\n{''.join(differences)}"
                "Open the snapshot that it read and repeat its settings, or begin a new epoch."
            )
        pool_size = whole_number("pool_size", state["pool_size"], 1)
        self._settings = replace(self._settings, pool_size=pool_size, starts_small=bool(state.get("starts_small")))
        self._epoch = whole_number("epoch", state.get("epoch"))
        self._start = self._position = whole_number("position", state.get("position"))

    def _identity(self) -> dict[str, object]:
        layout = self._samples.fingerprint()
        settings = asdict(self._settings)
        if not self._settings.starts_small:
            del settings["starts_small"]
        return {**settings, "samples_by_episode": layout, "worker": list(self._worker or _torch_worker())}

    def __iter__(self) -> Iterator[Any]:
        worker, workers = self._worker or _torch_worker()
        if _torch_worker_info():
            if self._has_run_in_worker:  # A persistent worker's copy, which `set_epoch` does not reach.
                self.set_epoch(self._epoch + 1)
            self._has_run_in_worker = True
        self._position = self._start
        if self._start + worker < self._settings.batches:
            settings = self._settings
            pools = EpochOrder(settings, self._epoch, self._sources).pools(self._start + worker, workers)
            ahead = self._fetch_next(pools)
            while True:
                pool = ahead()
                if pool is None:
                    break
                batches, read = pool
                ahead = self._fetch_next(pools)
                for numbers in batches:
                    seed = settings.seed, self._epoch, settings.rank, self._position + worker
                    batch = self._finish(read(numbers, seed), len(numbers))
                    self._position += workers
                    yield batch
                del pool, read  # Before the next one is decoded.
        self._start = 0

    def _next_pool(self, pools: Iterator[list[Array]]) -> _Pool | None:
        batches = next(pools, None)
        if batches is None:
            return None
        return batches, self._samples.pool(np.concatenate(batches), self._buffer)

    def _fetch_next(self, pools: Iterator[list[Array]]) -> Callable[[], _Pool | None]:
        """What gives the next pool. From a bucket, fetching it begins now."""
        if self._samples.is_local:
            return partial(self._next_pool, pools)
        future: Future[_Pool | None] = Future()

        def fetch() -> None:
            try:
                future.set_result(self._next_pool(pools))
            except BaseException as error:
                future.set_exception(error)

        # A daemon, so that a training script that ends in mid-epoch does not wait for it.
        threading.Thread(target=fetch, name="rollmill-prefetch", daemon=True).start()
        return future.result


def _sources(samples: Streamable, weights: Mapping[str, float] | None) -> list[WeightedGroup]:
    if weights is None:
        return [WeightedGroup(np.array([0]), np.array([len(samples)]), 1)]
    names = samples.groups()
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise UsageError(
            f"Expected a weight for each dataset that has samples, {list(names)}; found {weights!r:.200}. "
            "A weight of 0 leaves a dataset out."
        )
    are_valid = all(isinstance(w, int | float | np.number) and 0 <= w < math.inf for w in weights.values())
    if not are_valid or not any(weights.values()):
        raise UsageError(f"Expected weights of 0 or more, and one above 0; found {dict(weights)}.")
    return [WeightedGroup(starts, counts, float(weights[name])) for name, (starts, counts) in names.items()]


def _part(given: Share, which: str, of: str) -> tuple[int, int] | None:
    if given == (None, None):
        return None
    number, total = whole_number(which, given[0]), whole_number(of, given[1], 1)
    if number >= total:
        raise UsageError(f"Expected {which} to be below {of}, as it counts from 0; found {number} and {total}.")
    return number, total


# These use PyTorch only if the user has imported it.


def _pass_for_torch_iterable() -> None:
    data = sys.modules.get("torch.utils.data")
    if data:
        data.IterableDataset.register(Stream)


def _torch_worker_info() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def _torch_worker() -> tuple[int, int]:
    info = _torch_worker_info()
    if info:
        return info.id, info.num_workers
    return 0, 1


def _torch_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
