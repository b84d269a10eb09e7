"""Incremental detokenization, with stop strings."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Detokenizer:
    """Turns a growing answer into text, in time that is linear in its length."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stop: Sequence[str] = ()) -> None:
        self._decode, self._stop = decode, stop
        self.text = ""  # whole characters only; it ends before a stop string
        self.stopped = False
        # A token's text depends on what precedes it, so new ones are decoded after some context.
        self._context: list[int] = []
        self._pending: list[int] = []
        self._known = 0  # characters of `_context + _pending` that are not new
        self._taken = 0

    def push(self, token_ids: Sequence[int]) -> bool:
        """Add tokens, and return whether the text has reached a stop string."""
        if self.stopped:
            return True
        self._pending += token_ids
        decoded = self._decode(self._context + self._pending)
        new, before = decoded.rstrip(INCOMPLETE)[self._known :], len(self.text)
        self.text += new
        self._known += len(new)
        if new and not decoded.endswith(INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._known = len(self._decode(self._context))
        starts = [self.text.find(stop, max(before + 1 - len(stop), 0)) for stop in self._stop]
        if found := [start for start in starts if start >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
        return self.stopped

    def take(self) -> str:
        """The text that was not taken yet, but for an end that may begin a stop string."""
        longest = max(map(len, self._stop), default=0)
        tails = range(max(len(self.text) - longest, self._taken), len(self.text))
        begins_stop = (i for i in tails if any(s.startswith(self.text[i:]) for s in self._stop))
        start, self._taken = self._taken, next(begins_stop, len(self.text))
        return self.text[start : self._taken]
