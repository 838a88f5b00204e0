"""The errors that clients get."""

import logging
import traceback
from dataclasses import dataclass

from draftwood.core.errors import DraftwoodError

log = logging.getLogger("draftwood")


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:  # replicas send these between processes
        return ApiError, (self.status, self.message, self.param, self.code)


def unsupported(param: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"This server does not support this use of {param}. {remedy}", param, "unsupported_parameter")


def invalid_schema(param: str, error: DraftwoodError) -> ApiError:
    return ApiError(400, f"Cannot use {param}. {error}", param, "invalid_schema")


def overloaded() -> ApiError:
    return ApiError(503, "The server's queue is full. Try again shortly.", code="overloaded")


def no_engine() -> ApiError:
    return ApiError(503, "No engine is running. The server's log says why.", code="no_engine")


def as_api_error(error: Exception, status: int = 400) -> ApiError:
    """A `DraftwoodError` gets `status` and keeps its message. An unexpected error becomes a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DraftwoodError):
        return ApiError(status, str(error))
    # The message of an unexpected error could quote a prompt, so only its type and traceback are logged.
    log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed on this request ({type(error).__name__}). Its log has the traceback.")
