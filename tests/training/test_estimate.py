import pytest

from drafthead.data.settings import DataSettings
from drafthead.training import estimate
from drafthead.training.losses import LossSettings
from drafthead.training.settings import TrainSettings
from tests.helpers import composed, random_head


@pytest.fixture(scope="module")
def said(tiny):
    config, head = composed("train"), random_head(tiny)

    def say(data=None, **train):
        data = DataSettings(**config["data"] | (data or {}))
        settings = TrainSettings(**config["train"] | train)
        return estimate.estimate(tiny, head, data, settings, LossSettings(**config["loss"]), 1)

    return say


def test_it_grows_with_the_work_and_falls_with_the_devices_speed(said, monkeypatch):
    seconds = []
    monkeypatch.setattr(estimate, "_duration", seconds.append)
    monkeypatch.setattr(estimate, "HOST_SECONDS", 0)
    for speed, factor in [(1e9, 1), (2e9, 1), (1e9, 3)]:
        monkeypatch.setattr(estimate, "_gemm_flops_per_second", lambda *_, speed=speed: speed)
        said({"conversations": 100 * factor}, max_steps=10 * factor)
    assert min(seconds) > 0
    assert seconds == pytest.approx([s * f for f in (1, 0.5, 3) for s in seconds[:2]])


def test_it_names_only_what_the_run_will_do(said):
    assert "to write 160 conversations" in said()
    assert "to write each 1,000 answers" in said({"path": "chats.jsonl"})
    kept = said({"path": "chats.jsonl", "regenerate": False}, max_steps=10**12, max_seconds=600)
    assert kept.endswith("): 10 min to train.")
