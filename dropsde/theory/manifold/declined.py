"""The error that a theory raises in place of a number that it cannot stand behind."""

from dropsde.errors import InputError


class Declined(InputError):  # noqa: N818
    """The theory does not apply. The message is the reason, as a lower-case sentence fragment."""
