"""The error that users are meant to read."""


class UniterError(ValueError):
    """Bad input. The message names the file, row or key, and the remedy.

    The command line prints it without a traceback.
    """
