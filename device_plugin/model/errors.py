"""Errors that are shown to a person as they are, with no traceback."""


class UserError(Exception):
    """Bad input or a bad set-up. The message names the cause and the fix."""


class Refusal(Exception):
    """A sound request that the node cannot honour now. The message names the reason or the holder."""
