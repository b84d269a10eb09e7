import gc
import weakref

import pytest

from drafthead.imports import importing


class Loop:
    def __init__(self):
        self.itself = self


def test_the_collector_rests_during_an_import_and_loses_nothing():
    with importing():
        assert not gc.isenabled()
        garbage = weakref.ref(Loop())
    assert gc.isenabled()
    gc.collect()
    assert garbage() is None


def test_a_failed_import_leaves_the_collector_running():
    with pytest.raises(ImportError), importing():
        import no_such_module  # noqa: F401
    assert gc.isenabled()


def test_the_programs_own_settings_of_the_collector_stay():
    gc.disable()
    try:
        with importing():
            pass
        assert not gc.isenabled()
        gc.enable()
        gc.freeze()
        with importing():
            pass
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()
        gc.enable()
