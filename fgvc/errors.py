"""The failures that a user can act on. Each message gives the cause and the next step."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

ImageFault = Literal[
    "empty_image",
    "not_an_image",
    "broken_image",
    "too_many_pixels",
    "unreadable_file",
    "invalid_box",
]


class FgvcError(Exception):
    """Base class. Commands print its message in place of a traceback."""


class ImageError(FgvcError):
    """An image cannot be turned into pixels. `code` is a stable word for programs."""

    def __init__(self, message: str, code: ImageFault) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message


class BundleError(FgvcError):
    """A bundle is missing, damaged, too new, or lacks what was asked of it."""


class RuntimeUnavailableError(FgvcError):
    """A runtime cannot start on this machine."""


class VerificationError(FgvcError):
    """A graph or an engine does not give its reference's answers."""


def install_command(extras: str) -> str:
    return f'`pip install ".[{extras}]"` in the fgvc checkout'


def too_old(gpu: str, capability: tuple[int, int], oldest: tuple[int, int]) -> str:
    has, needed = (".".join(map(str, version)) for version in (capability, oldest))
    return (
        f"The {gpu} is too old: it has compute capability {has}, and the installed CUDA libraries "
        f"need {needed} or more. Use a newer GPU, or --device cpu."
    )


def invalid_fields(error: "ValidationError") -> str:
    """Pydantic's findings on one line."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'content'}: "
        + problem["msg"].removeprefix("Value error, ")
        for problem in error.errors()
    )
