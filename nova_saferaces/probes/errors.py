"""The ways a probe ends without an answer."""


class CannotTell(Exception):
    """No verdict is possible; the message says why, in one line."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
