"""The exceptions that end a command early, with a message that users are meant to read."""


class UniterError(ValueError):
    """The input is bad. The message names the file, row or key, and the remedy.

    The command line prints it without a traceback.
    """


class ExportedModelError(UniterError, AttributeError):
    """An ONNX export was asked for what only torch's model has. `hasattr` takes this as a no."""

    def __init__(self, source: object) -> None:
        super().__init__(
            f"{source} is an ONNX export, which can only predict. "
            "Give the model that it was exported from."
        )


class Stopped(SystemExit):
    """A signal has stopped a run, which has saved. Uncaught, this exits with `STATUS`."""

    STATUS = 75  # EX_TEMPFAIL: try again later

    def __init__(self) -> None:
        super().__init__(self.STATUS)
