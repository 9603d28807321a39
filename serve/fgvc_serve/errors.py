"""The error that ends a request with an HTTP status."""


class RequestError(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(status, code, detail)
        self.status, self.code, self.detail = status, code, detail


def overloaded(cause: str) -> RequestError:
    return RequestError(503, "overloaded", f"{cause} Try again in a moment.")
