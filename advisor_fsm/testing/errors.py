"""The simulator's error responses."""

from typing import Any

from .server_view import Json

_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class FakeAPIError(Exception):
    """An error response. Like the SDK's errors, it has a `status_code` and a `body`.

    Args:
        status_code, message: The HTTP status, and the API's words.
        rule: The name of the rule that was broken, if any.
        **details: The `details` of the error's body.
    """

    def __init__(self, status_code: int, message: str, rule: str = "", **details: Any) -> None:
        super().__init__(message)
        self.status_code, self.message, self.rule = status_code, message, rule
        self.request: Json = {}
        error = {"type": _ERROR_TYPES.get(status_code, "api_error"), "message": message}
        self.body = {"type": "error", "error": error | ({"details": details} if details else {})}
