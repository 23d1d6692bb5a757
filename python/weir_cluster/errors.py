"""What the package raises."""


class WeirError(Exception):
    """A refusal by the cluster, or a failure to reach it.

    `code` is one of the API's stable codes.
    """

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        super().__init__(code, message, hint)
        self.code, self.message, self.hint = code, message, hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class GrantGone(WeirError):
    """The grant has been recalled or is not held, so nothing was launched.

    It can happen at any moment.
    """


class WorkerLost(WeirError):
    """An executor's worker died under a call.

    The call is not repeated, as it may have had effects.
    """
