"""The error that stands for a user's mistake."""


class ChecksameError(Exception):
    """The job cannot be done as asked. The message is one line that names the cause; the CLI exits with 2."""


class UnavailableError(ChecksameError):
    """A backend was asked for by name, and cannot run here."""


class CaseError(ChecksameError, ValueError):
    """The fields of a case do not describe an attention call."""


def require(holds: object, message: str) -> None:
    """Raise CaseError with the message unless the condition holds."""
    if not holds:
        raise CaseError(message)
