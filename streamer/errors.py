"""The exceptions that users see as a message, without a traceback.

Callers tell errors apart by type and by attributes, never by their text. A subclass that only one package raises and
catches is defined in that package.
"""

from streamer.messages import MessageSource, Suggestion, UserMessage


class StreamerError(Exception):
    """The base class. `message` says what was found, what was expected and, if there is one, which setting helps."""

    def __init__(self, message: MessageSource) -> None:
        self.message = UserMessage(message)
        super().__init__(self.message)

    @property
    def suggestions(self) -> tuple[Suggestion, ...]:
        """The settings that may fix the error. If there are several, they are alternatives."""
        return self.message.suggestions


class SettingsError(StreamerError):
    """A setting or an option is invalid, or conflicts with another."""


class UsageError(StreamerError):
    """A function of the Python API was called with invalid arguments, or in the wrong order."""


class PluginError(StreamerError):
    """A custom metric or column cannot be loaded or is declared incorrectly."""


class InputError(StreamerError):
    """An input file, frame or topic cannot be used."""


class UnreadableFileError(InputError):
    """An input file is missing, corrupt, or in an unsupported format or encoding."""


class MissingHeaderError(InputError):
    """A delimited file has no header with a known column name, and `columns` is not set."""


class MissingColumnError(InputError):
    """A table has no column for a required field."""


class AmbiguousInputError(InputError):
    """The input has several interpretations that give different scores. The suggestions select one."""


class NoValidRowsError(InputError):
    """Every row of an input was rejected or skipped."""

    def __init__(self, message: MessageSource, invalid_fields: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.invalid_fields = invalid_fields  # The `field` of each rejection that has one.


class StreamMismatchError(InputError):
    """The ids or timestamps of the two streams do not match, so the metrics would be meaningless."""


class RequirementNotMetError(StreamerError):
    """A replay has finished, but a bound that `--require` sets does not hold."""


class OutputError(StreamerError):
    """An output file or a temporary file cannot be written."""


class StateError(StreamerError):
    """Saved state cannot be read, written or used under the current settings."""


class ServiceError(StreamerError):
    """Kafka or another service cannot be reached, or refuses a request."""


class ResourceError(StreamerError):
    """A resource of the process, such as memory or a port, is exhausted or unavailable."""
