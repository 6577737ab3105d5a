"""How a job names a file, or holds a Python object in place of a name."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from headrace.job.memory import MEMORY, Handle

# User info, a port, or a query. A `?` alone is a glob.
_PRIVATE_URL = re.compile(r"\w+://([^/]*[@:]|.*\?[^/]*=)")


def _without_secrets(location: str) -> str:
    if _PRIVATE_URL.match(location):  # not quoted in the message, which may be logged
        raise ValueError(
            "a URL holds a bucket and a path, with no user, port or query; "
            "set credentials and AWS_ENDPOINT_URL in the server's environment"
        )
    return location


Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$"), AfterValidator(_without_secrets)]


def or_object(handle_of: Callable[[Any], Handle], takes_text: bool = True) -> WrapValidator:
    def validate(given: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(given, Handle):
            return given
        if isinstance(given, str | bytes | os.PathLike) and (takes_text or str(given).startswith(MEMORY)):
            return as_text(os.fspath(given))
        return handle_of(given)

    return WrapValidator(validate)
