from types import SimpleNamespace

import pytest

from drafthead.data.distill import journal
from drafthead.data.prepare import prepare_corpus
from drafthead.data.settings import DataSettings
from drafthead.decoding.batch import Request
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.scheduler import Scheduler
from tests.helpers import chat_of, composed, cut_short, write_jsonl


@pytest.fixture
def written(monkeypatch):
    """Counts the texts that are written, and presses Ctrl-C at `written["limit"]` of them."""
    run, counts = Scheduler.run, {"texts": 0, "limit": None}

    def counted(*args):
        for finished in run(*args):
            for index, answer in finished.items():
                if counts["texts"] == counts["limit"]:
                    raise KeyboardInterrupt
                counts["texts"] += 1
                yield {index: answer}

    monkeypatch.setattr(Scheduler, "run", counted)
    return counts


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("own_prompts", [False, True])
def test_interrupted_writing_goes_on_to_the_same_corpus(tiny, tmp_path, written, own_prompts, cut):
    chats = [{"messages": chat_of(f"question {i}", "so", f"and {i}?", "yes")} for i in range(12)]
    changes = {"conversations": 12, "prompt_tokens": 5, "answer_tokens": 8, "batch_size": 4}
    changes |= {"sampled": 0.3, "follow_ups": 0.5}
    changes["path"] = str(write_jsonl(tmp_path / "chats.jsonl", chats)) if own_prompts else None
    usual = composed("train")["data"] | changes

    def prepare(name):
        written["texts"] = 0
        return prepare_corpus(tiny, DataSettings(**usual | {"cache_dir": str(tmp_path / name)}))

    whole, total = prepare("whole"), written["texts"]
    written["limit"] = 18
    with pytest.raises(KeyboardInterrupt):
        prepare("parts")
    if cut:
        cut_short(*tmp_path.glob("parts/*/*.jsonl"))
    written["limit"] = None
    parts = prepare("parts")
    assert written["texts"] <= total - (5 if cut else 14)  # a batch under way is lost
    assert parts.tokens.tolist() == whole.tokens.tolist()
    assert (parts.spans.tolist(), parts.sampled) == (whole.spans.tolist(), whole.sampled)
    assert [path.suffix for path in (tmp_path / "parts").iterdir()] == [".safetensors"]


def test_texts_reach_the_file_once_a_second(tmp_path, monkeypatch):
    writer, counts = journal.Journal(tmp_path), []
    for token, now in enumerate((0.0, 0.5, 0.9, 1.0, 1.5)):
        monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda now=now: now))
        writer.add(Request([token], 1, 0, Sampling()), 0.0, [token])
        writer.save_if_due()
        counts.append(len(journal.Journal(tmp_path).saved))
    assert counts == [1, 1, 1, 4, 4]
