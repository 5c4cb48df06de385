"""The errors that users see without a traceback."""

import errno
import sqlite3


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where it can, the remedy."""


class DamagedFile(UserError):
    """A stored file that cannot be read whole. An older one may stand in for it."""


class Interrupted(Exception):
    """The run was asked to stop, and has saved."""


# EX_TEMPFAIL, the exit status of an interrupted run. A job script requeues on it.
INTERRUPTED_STATUS = 75
# Users are warned of a smaller test set: its AP moves by many points from one choice of images to another.
FEW_TEST_IMAGES = 50
# Users' mistakes, and failures of the file system or of SQLite's use of it.
EXPLAINABLE = (UserError, OSError, sqlite3.OperationalError)


def explain(error: Exception) -> str:
    """The message for one of the EXPLAINABLE errors."""
    message = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) and error.filename else str(error)
    no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if no_room or getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return f"The disk is full or failing ({message}). Saved checkpoints are intact: make room, then use --resume."
    return message


def check_version(path: object, version: int, known: int) -> None:
    if version > known:
        raise UserError(f"{path} has format version {version}, but this ISMT reads up to {known}. Upgrade ISMT.")
