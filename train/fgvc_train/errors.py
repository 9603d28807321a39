"""Failures of training that a user can act on."""

from fgvc.errors import FgvcError


class DataError(FgvcError):
    """The photos cannot be trained on as they are."""


class SettingsError(FgvcError):
    """A method, backbone, size or setting is unknown, or they do not fit together."""


class RunError(FgvcError):
    """A run is missing, damaged, unfinished or in the way."""


class DivergedError(RunError):
    """The loss or the weights are no longer numbers."""
