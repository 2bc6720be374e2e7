"""The errors that shardfmt raises. Each takes one message, so it survives a worker process."""


class ShardfmtError(Exception):
    """Base class of every error that shardfmt raises on purpose."""


class UsageError(ShardfmtError, ValueError):
    """An argument or a saved state does not fit the dataset or the other arguments."""


class InputError(ShardfmtError, ValueError):
    """A source file or a record cannot be converted."""


class DamageError(ShardfmtError):
    """A file of a dataset is missing, cut short or changed."""

    @classmethod
    def at(cls, place: str, fault: str) -> "DamageError":
        return cls(f"{place} {fault}.\nRestore the file from a copy, or convert the data again.")


class StorageError(ShardfmtError):
    """A place cannot be read or written, or does not hold what was expected."""


class NotFoundError(StorageError):
    """A store has no file of that name."""


class DeniedError(StorageError):
    """A store refuses access. To those who may not list it, it also says so of a missing file."""


class ThrottledError(StorageError):
    """A store went on asking for fewer requests for as long as they were retried."""


class UnreachableError(StorageError):
    """A store gave no whole answer for as long as it was retried."""


class RecordError(InputError):
    """A fault in one value of a column. The caller knows where `row` came from, and says so."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row
