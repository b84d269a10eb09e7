"""Results as a table and a verdict for the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from drafthead.decoding.tracing.causes import CAUSES

NOISE = 0.03  # a speedup this near 1 is within the spread between runs
LIVE_TITLES = ["tokens/s", "plain\ntokens/s", "speedup\nover plain", "over\ntransformers"]
LIVE_TITLES += ["equal\nto plain"]
# Control characters but for tab and newline, and those that reorder text.
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey, such as the escape codes in a user's file."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _cells(row: Mapping[str, Any], live: bool) -> list[str]:
    if not live:
        return [_shown(row["tokens_per_step"], "{:.2f}"), f"{row['steps']:,}", str(row["prompts"])]
    return [
        _shown(row["tokens_per_step"], "{:.2f}"),
        _shown(row["tokens_per_second"], "{:,.1f}"),
        _shown(row["plain_tokens_per_second"], "{:,.1f}"),
        _shown(row["speedup"], "{:.2f}x"),
        _shown(row["speedup_over_transformers"], "{:.2f}x"),
        f"{row['equal_to_plain']}/{row['prompts']}",
    ]


def heading(results: Mapping[str, Any]) -> str:
    tree = results["tree"]
    shape = "{kind} tree of {nodes} nodes".format(**tree) if tree else "no tree"
    if tree and tree["depth"]:
        shape += ", width {width}, depth {depth}".format(**tree)
    if tree and (least := tree.get("min_confidence")):
        shape += f", min_confidence {least}"
    shape += ", with lookup" * results["lookup"] + "; invariant" * results["invariant"]
    shape += "; no CUDA graphs" * bool(results.get("why_not_captured"))
    if (kind := results["verifier"]["kind"]) != "exact":
        shape += f"; verifier {kind}" + " (lossy)" * results["lossy"]
    shape += f"; batches of {results['batch_size']}" * (results["batch_size"] > 1)
    dtype = results["dtype"]
    if quant := results.get("quant"):
        dtype += f" with {quant} weights (not in transformers)"
    return f"{results['model']}, {dtype}, {results['hardware']}; {shape}"


def print_results(results: Mapping[str, Any]) -> None:
    table = Table("task", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    live = results["mode"] == "live"
    for title in ("tokens\nper step", *(LIVE_TITLES if live else ("steps", "prompts"))):
        table.add_column(title, justify="right")
    for group, row in results["groups"].items():
        table.add_row(Text(printable(group)), *_cells(row, live))  # Text has no markup
    table.add_section()
    table.add_row("all" + " (lossy)" * results["lossy"], *_cells(results, live), style="bold")
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(printable(heading(results)), soft_wrap=True)
    console.print(table)
    for line in _remarks(results):
        console.print(printable(line), soft_wrap=True)


def _cost(results: Mapping[str, Any]) -> str:
    line = "Lossy: the log-likelihood of a token is {log_likelihood:.3f}, against plain decoding's "
    line += "{plain_log_likelihood:.3f}."
    if results["graded_answers"]:
        line += " Answers graded: {graded_answers}."
        line += " Accuracy: {accuracy:.1%}, against {plain_accuracy:.1%}."
    return line.format(**results)


def chain_remark(metrics: Mapping[str, Any]) -> str:
    """For the metrics of an evaluation or of a validation."""
    length = metrics["best_chain_length"]
    return (
        f"In a server, a chain of {length} is expected to be fastest, with "
        f"{metrics['chain_tokens_per_step'][length - 1]:.2f} tokens per step."
    )


def _remarks(results: Mapping[str, Any]) -> Iterator[str]:
    if rates := results["acceptance_by_depth"][:10]:
        yield "Acceptance by depth: " + ", ".join(_shown(rate, "{:.2f}") for rate in rates) + "."
    if ends := results.get("step_ends"):
        yield (
            "Why steps ended: "
            + "; ".join(
                f"{CAUSES[name].title}, {count / results['steps']:.0%}"
                + (f" ({setting})" if (setting := CAUSES[name].setting) else "")
                for name, count in ends.items()
            )
            + "."
        )
    if results.get("best_chain_length"):
        yield chain_remark(results)
    if results["lossy"]:
        yield _cost(results)
    if instruction := results.get("instruction"):
        yield f"Each question was asked as {instruction!r}."
    if skipped := results.get("skipped_prompts"):
        yield f"Prompts left out as too long for the model's context: {skipped}."
    if looping := results["looping_answers"]:
        rest = _shown(results["tokens_per_step_without_loops"], "{:.2f}")
        yield f"Answers that loop: {looping}. Tokens per step without them: {rest}."
    if (rate := results.get("rejection_sampling_acceptance")) is not None:
        yield f"Acceptance at depth 1 under classic rejection sampling: {rate:.2f}."
    if ranges := [
        f"{name.replace('_', ' ')} {span[0]:.2f} to {span[1]:.2f}"
        for name, span in results["intervals"].items()
        if span
    ]:
        yield f"95% intervals over prompts: {', '.join(ranges)}."
    if results["mode"] == "replay":
        yield "These steps were replayed against plain decoding's text, so nothing was timed."
        return
    if results.get("baseline_shared"):
        yield "Plain decoding was timed at an earlier point of this sweep."
    yield (
        f"Start-up took {results['startup_seconds']:.1f} s. First token after "
        f"{results['time_to_first_token'] * 1000:.1f} ms. Speedup with the prefill counted: "
        f"{_shown(results['end_to_end_speedup'], '{:.2f}x')}."
    )
    margins = [a["difference"]["logit_margin"] for a in results["answers"] if a["difference"]]
    if margins and results["verifier"]["kind"] != "exact":
        yield "This verifier need not give plain decoding's tokens; drafthead verify tests its fit."
    elif margins:
        yield (
            f"Outputs that differ from plain decoding: {len(margins)}, with logit margins up to "
            f"{max(margins):.3g} at the first difference. results.json has the positions."
        )
    if (speedup := results["speedup"]) is None:
        yield "Every answer ended at its first token, so there is no speed to compare."
    elif speedup > 1 + NOISE:
        yield f"A speedup on this hardware: {speedup:.2f} times the speed of plain decoding."
    else:
        yield f"No speedup on this hardware: {speedup:.2f} times the speed of plain decoding."
