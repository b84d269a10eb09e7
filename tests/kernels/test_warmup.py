import threading

from drafthead.kernels import warmup
from tests.helpers import DEVICE, needs_gpu


@needs_gpu
def test_the_warm_up_logs_no_failure_and_leaves_no_thread(monkeypatch, caplog):
    monkeypatch.setattr(warmup, "_warmed", set())
    threads = threading.active_count()
    with caplog.at_level("DEBUG", warmup.logger.name), warmup.background_warmup(DEVICE):
        pass
    assert not caplog.records
    assert threading.active_count() == threads
