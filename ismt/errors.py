"""The one kind of error that users see without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where it can, the remedy."""
