"""The ways a probe ends without an answer."""


class CannotTell(Exception):
    """No verdict is possible; the message says why, in one line."""


class Interrupted(CannotTell):
    def __init__(self) -> None:
        super().__init__('interrupted')


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
