from tests.commands.running import CHATS, TRAIN, command, evaluate, train
from tests.helpers import write_jsonl


def test_a_quantized_run_says_so_and_resumes_only_as_such(tiny_folder, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    data = ["data.path=chats.jsonl", "data.regenerate=false"]
    train(tmp_path, tiny_folder, *data, "model.quant=int8")
    again = [f"model.name={tiny_folder}", *TRAIN, *data, "output_dir=run", "resume=true"]
    refused = command(tmp_path, "train", *again)
    assert refused.status == 1
    assert "model.quant" in refused.err
    results, outcome = evaluate(tmp_path, "model.quant=int8", "report=false")
    assert results["quant"] == "int8"
    assert "with int8 weights" in outcome.out
