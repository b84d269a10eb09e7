"""Importing large libraries faster. Every folder may import this module."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OWN_FROZEN = 1000  # Python 3.12 keeps a few hundred objects frozen; more are the program's doing


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects that last, so the garbage collector is kept from walking them."""
    if not gc.isenabled() or gc.get_freeze_count() > OWN_FROZEN:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation
        gc.enable()
