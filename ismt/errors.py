"""The errors that users see without a traceback."""

import errno


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where it can, the remedy."""


class DamagedFile(UserError):
    """A stored file that cannot be read whole. An older one may stand in for it."""


class Interrupted(Exception):
    """The run was asked to stop, and has saved."""


# EX_TEMPFAIL, the exit status of an interrupted run. A job script requeues on it.
INTERRUPTED_STATUS = 75


def explain(error: Exception) -> str:
    """A message for a UserError, or for a failure of the file system or of SQLite."""
    if isinstance(error, UserError):
        return str(error)
    message = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) and error.filename else str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "disk" in str(error):
        return f"The disk is full or failing ({message}). Saved checkpoints are intact: make room, then use --resume."
    return message
