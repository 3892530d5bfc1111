"""Output of any length, in bounded memory."""


class KeptOutput:
    """Keeps both ends, because a program's result or its traceback comes last."""

    def __init__(self, limit: int) -> None:
        self._head = limit // 2
        self._limit = limit
        self.dropped = 0
        self.data = bytearray()

    def add(self, chunk: bytes) -> None:
        self.data += chunk
        if (excess := len(self.data) - self._limit) > 0:
            del self.data[self._head : self._head + excess]
            self.dropped += excess

    @property
    def total(self) -> int:
        return len(self.data) + self.dropped

    def text(self) -> str:
        gap = f"\n[{self.dropped} bytes left out]\n".encode() if self.dropped else b""
        return (self.data[: self._head] + gap + self.data[self._head :]).decode(errors="replace")
