"""The console's error responses, which have the same fields as those of the admin API."""

from starlette.responses import JSONResponse, Response

NEW_LINK_HINT = "Run `lever console` for a new link."


class HttpError(Exception):
    def __init__(self, status: int, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.status, self.message, self.hint = status, message, hint

    def build_response(self) -> Response:
        return JSONResponse({"cause": self.message, "fix": self.hint}, self.status)
