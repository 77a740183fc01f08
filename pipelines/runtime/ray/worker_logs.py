"""Carrying what a worker logs to the driver, which is where people look."""

import contextlib
import logging
import logging.handlers
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator

_log = logging.getLogger("rollmill")
_MOST_RECORDS = 200  # For each piece. The latest are kept.


class _Keeper(logging.handlers.QueueHandler):
    """Its base class turns each record into one that pickles."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self.records: deque[logging.LogRecord] = deque(maxlen=_MOST_RECORDS)
        self._worker = f"worker {socket.gethostname()}:{os.getpid()}"

    def enqueue(self, record: logging.LogRecord) -> None:
        record.msg = f"{self._worker}: {record.msg}"
        self.records.append(record)


def level() -> int:
    """How much this process wants to hear."""
    return _log.getEffectiveLevel()


@contextlib.contextmanager
def keeping(level: int) -> Iterator[deque[logging.LogRecord]]:
    """On a worker: the records of one piece. An error that ends the piece takes them along."""
    keeper, before = _Keeper(), _log.level
    _log.addHandler(keeper)
    _log.setLevel(level)
    try:
        yield keeper.records
    except Exception as error:
        vars(error)["worker_records"] = keeper.records
        raise
    finally:
        _log.removeHandler(keeper)
        _log.setLevel(before)


def records_of(error: BaseException) -> Iterable[logging.LogRecord]:
    records: Iterable[logging.LogRecord] = vars(error).pop("worker_records", ())
    return records


def replay(records: Iterable[logging.LogRecord]) -> None:
    """On the driver. Each record keeps the time at which it was made."""
    for record in records:
        logging.getLogger(record.name).handle(record)
