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
        self._context_text = self._incomplete = ""
        self._emitted = 0  # characters of `_pending` that are in `text` already
        self._taken = 0

    def push(self, token_ids: Sequence[int]) -> bool:
        """Add tokens, and return whether the text has reached a stop string."""
        if self.stopped:
            return True
        pending, before = [*self._pending, *token_ids], len(self.text)
        decoded = self._decode(self._context + pending)
        if INCOMPLETE in decoded and len(token_ids) > 1:  # so that no grouping changes the text
            return any(self.push([token]) for token in token_ids)
        if decoded.startswith(self._context_text):
            decoded = decoded.removeprefix(self._context_text)
        else:  # byte fallback replaces a whole run of bytes if its end is incomplete
            decoded = self._decode(pending)
        self.text += (new := decoded.rstrip(INCOMPLETE)[self._emitted :])
        if new and not decoded.endswith(INCOMPLETE):
            self._context, self._context_text = pending, self._decode(pending)
            self._pending, self._emitted = [], 0
        else:
            self._pending, self._emitted = pending, self._emitted + len(new)
        self._incomplete = decoded[len(decoded.rstrip(INCOMPLETE)) :]
        starts = [self.text.find(stop, max(before + 1 - len(stop), 0)) for stop in self._stop]
        if found := [start for start in starts if start >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
        return self.stopped

    @property
    def final_text(self) -> str:
        """`text`, and the replacement for a character that the last token left incomplete."""
        return self.text if self.stopped else self.text + self._incomplete

    def take(self) -> str:
        """The text that was not taken yet, but for an end that may begin a stop string."""
        longest = max(map(len, self._stop), default=0)
        tails = range(max(len(self.text) - longest, self._taken), len(self.text))
        begins_stop = (i for i in tails if any(s.startswith(self.text[i:]) for s in self._stop))
        start, self._taken = self._taken, next(begins_stop, len(self.text))
        return self.text[start : self._taken]
