"""Which failures of a store pass by themselves, and what to tell the user about the others."""

import contextlib
import errno
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from ..errors import MissingFileError, StorageError, describe
from ..logs import logger_for
from . import traffic
from .outage_log import OutageLog

T = TypeVar("T")

_log = logger_for(__name__)
_retries = OutageLog(_log)

PATIENCE_SECONDS = 120.0
# An endpoint that has never answered is more likely mistyped than down.
FIRST_CONTACT_PATIENCE_SECONDS = 3.0

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_most_patience: ContextVar[float] = ContextVar("patience", default=math.inf)

_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_NETWORK_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "TimeoutError",
}
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")

_first_contact_patience = [FIRST_CONTACT_PATIENCE_SECONDS]


@contextlib.contextmanager
def first_contact(patience: float) -> Iterator[None]:
    """Wait this long, in every thread, for an endpoint that has not answered this process yet."""
    _first_contact_patience.append(patience)
    try:
        yield
    finally:
        _first_contact_patience.pop()


def without_secrets(text: str) -> str:
    """Text with the passwords and signatures of its URLs taken out."""
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))


def pauses(first: float = 0.05, longest: float = 5.0) -> Iterator[float]:
    """Growing waits, jittered so that rivals spread out."""
    jitter = random.SystemRandom()  # Leaves the user's seeded generator alone.
    while True:
        yield first * jitter.uniform(0.5, 1.5)
        first = min(first * 2, longest)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _reply(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and S3 error code behind an error."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
        status = getattr(cause, "status", None)
        if isinstance(status, int):
            return status, None
    return None, None


def _is_any(error: BaseException, class_names: set[str]) -> bool:
    return any(kind.__name__ in class_names for cause in _causes(error) for kind in type(cause).__mro__)


def already_exists(error: BaseException) -> bool:
    return isinstance(error, FileExistsError) or _reply(error)[0] == 412


def is_denied(error: BaseException) -> bool:
    return _is_any(error, {"PermissionError"}) or _reply(error)[0] in (401, 403)


def is_full(error: BaseException) -> bool:
    return _reply(error)[0] == 507 or any(getattr(cause, "errno", None) in NO_SPACE for cause in _causes(error))


def is_passing(error: BaseException) -> bool:
    status, code = _reply(error)
    if status is not None:
        return status in _PASSING_STATUSES or code in ("RequestTimeout", "IncompleteBody")
    return _is_any(error, _NETWORK_ERRORS)


def no_such_file(where: object, action: str = "read") -> StorageError:
    return _cannot(MissingFileError, action, where, "there is no such file", "Check the path.")


def explain(error: BaseException, action: str, where: object) -> StorageError:
    """A failure of the system or of a store's client, as an error that names the place and says what to do."""
    status, code = _reply(error)
    if code == "NoSuchBucket":
        reason = "the bucket does not exist"
        advice = "Create it, or check its name and the endpoint."
    elif _is_any(error, {"NoCredentialsError", "PartialCredentialsError"}):
        reason = "no credentials were found"
        advice = (
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the storage option anon=true for a public bucket."
        )
    elif status in (401, 403):
        reason = f"access was denied ({code or status})"
        advice = "Check the credentials and what they may do."
    elif is_passing(error):
        reason = f"the store did not answer ({describe(error)})"
        advice = "Check the endpoint and the network, then run again."
    elif isinstance(error, FileNotFoundError | NotADirectoryError):
        return no_such_file(where, action)
    elif is_full(error):
        reason = "there is no space left"
        advice = "Free some and run again; what was committed is kept."
    else:
        reason = describe(error)
        advice = "Check the path, its permissions and the storage options."
    return _cannot(StorageError, action, where, reason, advice)


def _cannot(kind: type[StorageError], action: str, where: object, reason: str, advice: str) -> StorageError:
    file = without_secrets(str(where))
    reason = without_secrets(reason)
    return kind(f"Cannot {action} {file}: {reason}. {advice}", file=file, reason=reason)


@contextlib.contextmanager
def explained(action: str, where: object) -> Iterator[None]:
    """Turn the system's errors within the block into a `StorageError` that names the place."""
    try:
        yield
    except OSError as error:
        raise explain(error, action, where) from error


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Make this thread's requests give up soon, for a caller that keeps its data safe and tries again itself."""
    token = _most_patience.set(FIRST_CONTACT_PATIENCE_SECONDS)
    try:
        yield
    finally:
        _most_patience.reset(token)


def retrying(call: Callable[[], T], action: str, where: object, has_answered: bool) -> T:
    """Run an idempotent request, riding out throttling and outages."""
    started = time.monotonic()
    waits = pauses()
    has_failed = False
    while True:
        try:
            result = call()
        except StorageError:
            raise
        except Exception as error:
            has_answered = has_answered or _reply(error)[1] is not None  # With an S3 error code.
            patience = _first_contact_patience[-1]
            if has_answered:
                patience = PATIENCE_SECONDS
            if not is_passing(error) or time.monotonic() - started >= min(patience, _most_patience.get()):
                raise explain(error, action, where) from error
            wait = next(waits)
            why = without_secrets(_why(error))
            _retries.failed(f"Trying again in {wait:.2f} s to {action} {without_secrets(str(where))}: {why}")
        else:
            if has_failed:
                _retries.ended()
            return result
        has_failed = True
        traffic.add("storage_retries")
        time.sleep(wait)


def _why(error: BaseException) -> str:
    status, code = _reply(error)
    if status is None:
        return describe(error)
    if code in (None, str(status)):
        return f"the store answered {status}"
    return f"the store answered {status} ({code})"
