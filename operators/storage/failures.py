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

from ..errors import MissingFileError, RollmillError, StorageError, WithheldFileError, describe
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
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
    "TransportError",
}
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "NoCredentials"}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_NOT_PUBLIC = "PublicAccessNotPermitted"  # Azure says so with a 409.
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# The codes that concern one file, with why it cannot be read and what to do.
_ARCHIVED = ("it is archived", "Restore it from its cold storage class first.")
_WITHHELD = {
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "BlobBeingRehydrated": _ARCHIVED,
    "GatedRepo": ("its repository is gated", "Accept the terms on its page, and log in with `hf auth login`."),
}
_URL_LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!az://)[^/\s@]+@")  # Azure has its container there.
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")

_first_contact_patience = [FIRST_CONTACT_PATIENCE_SECONDS]


class Refusal(Exception):
    """A store's answer to a request that failed, where its client has no error that says it."""

    def __init__(self, status: int, code: str | None = None) -> None:
        super().__init__(f"{status} {code or ''}".strip())
        self.status, self.error_code = status, code


class NoCredentials(Exception):
    """The store wants credentials, and none were found."""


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


def reply_of(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the store's error code behind an error. Each client has its own names for them."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
        statuses = [getattr(cause, "status", 0), getattr(cause, "status_code", 0), getattr(response, "status_code", 0)]
        if type(cause).__name__ == "HttpError":  # gcsfs's. In aiohttp's errors, `code` is no answer of the server's.
            statuses.append(getattr(cause, "code", 0))
        for status in statuses:
            if isinstance(status, int) and status >= 300:
                code = getattr(cause, "error_code", None)
                return status, getattr(code, "value", code)
    return None, None


def _is_any(error: BaseException, class_names: set[str]) -> bool:
    return any(kind.__name__ in class_names for cause in _causes(error) for kind in type(cause).__mro__)


def unless_it_exists(create: Callable[[], object]) -> bool:
    """Make a conditional write. False means that the file was there."""
    try:
        create()
    except Exception as error:
        status, code = reply_of(error)
        if isinstance(error, FileExistsError) or status == 412 or code == "BlobAlreadyExists":
            return False
        raise
    return True


def lacks_credentials(error: BaseException) -> bool:
    return _is_any(error, _NO_CREDENTIALS) or reply_of(error)[1] == _NOT_PUBLIC


def has_expired(error: BaseException) -> bool:
    return reply_of(error)[1] in _EXPIRED


def is_withheld(error: BaseException) -> bool:
    return reply_of(error)[1] in _WITHHELD


def is_denied(error: BaseException) -> bool:
    return _is_any(error, {"PermissionError"}) or reply_of(error)[0] in (401, 403)


def is_full(error: BaseException) -> bool:
    return reply_of(error)[0] == 507 or any(getattr(cause, "errno", None) in NO_SPACE for cause in _causes(error))


def is_passing(error: BaseException) -> bool:
    status, code = reply_of(error)
    if code in _WITHHELD or code == _NOT_PUBLIC:
        return False
    if status is not None:
        return status in _PASSING_STATUSES or code in ("RequestTimeout", "IncompleteBody")
    return _is_any(error, _NETWORK_ERRORS)


def no_such_file(where: object, action: str = "read") -> StorageError:
    return cannot(MissingFileError, action, where, "there is no such file", "Check the path.")


def explain(error: BaseException, action: str, where: object, login_advice: str = "") -> StorageError:
    """A failure of the system or of a store's client, as an error that names the place and says what to do."""
    status, code = reply_of(error)
    if code in _WITHHELD:
        return cannot(WithheldFileError, action, where, *_WITHHELD[code])
    if code in _NO_BUCKET:
        reason = "the bucket does not exist"
        advice = "Create it, or check its name and the endpoint."
    elif lacks_credentials(error):
        reason = "no credentials were found"
        advice = f"It is not open to everyone. {login_advice}".strip()
    elif code in _EXPIRED:
        reason = "the temporary keys have expired"
        advice = "Renew them and run again; what was committed is kept. A profile or a role renews by itself."
    elif status in (401, 403):
        reason = f"access was denied ({code or status})"
        advice = "Check the credentials and what they may do."
    elif is_passing(error):
        reason = f"the store did not answer ({describe(error)})"
        advice = "Check the endpoint and the network, then run again."
    elif isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return no_such_file(where, action)
    elif is_full(error):
        reason = "there is no space left"
        advice = "Free some and run again; what was committed is kept."
    else:
        reason = describe(error)
        advice = "Check the path, its permissions and the storage options."
    return cannot(StorageError, action, where, reason, advice)


def cannot(kind: type[StorageError], action: str, where: object, reason: str, advice: str) -> StorageError:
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


def retrying(call: Callable[[], T], action: str, where: object, has_answered: bool, login_advice: str = "") -> T:
    """Run an idempotent request, riding out throttling and outages."""
    started = time.monotonic()
    waits = pauses()
    failed_at = None
    while True:
        try:
            result = call()
        except RollmillError:
            raise
        except Exception as error:
            now = time.monotonic()
            if failed_at is None:
                failed_at = now  # A long request that went well until now has used up no patience.
            status, code = reply_of(error)
            has_answered = has_answered or code is not None or status in (429, 503)
            if has_answered:
                deadline = failed_at + PATIENCE_SECONDS
            elif _is_any(error, {"TimeoutError"}):
                deadline = started + _first_contact_patience[-1]
            else:  # On a busy machine, making the client alone can take longer than this patience.
                deadline = failed_at + _first_contact_patience[-1]
            if not is_passing(error) or now >= min(deadline, started + _most_patience.get()):
                raise explain(error, action, where, login_advice) from error
            wait = next(waits)
            why = without_secrets(_why(error))
            _retries.failed(f"Trying again in {wait:.2f} s to {action} {without_secrets(str(where))}: {why}")
        else:
            if failed_at is not None:
                _retries.ended()
            return result
        traffic.add("storage_retries")
        time.sleep(wait)


def _why(error: BaseException) -> str:
    status, code = reply_of(error)
    if status is None:
        return describe(error)
    if code in (None, str(status)):
        return f"the store answered {status}"
    return f"the store answered {status} ({code})"
