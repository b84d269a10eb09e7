"""The format of results.json: its version, what its metrics mean, and reading it."""

from pathlib import Path
from typing import Any

from drafthead.errors import InputError
from drafthead.files import read_versioned

FORMAT_VERSION = 1
NAME = "results.json"

DEFINITIONS = {
    "tokens_per_step": "(New tokens - 1) / base-model passes after the prefill, each summed over "
    "the answers. Plain decoding scores 1.",
    "tokens_per_second": "New tokens / seconds of decoding, without the prefill and its token.",
    "speedup": "tokens_per_second / plain_tokens_per_second.",
    "plain_tokens_per_second": "The rate of the same code with a tree of one node.",
    "transformers_tokens_per_second": "The rate of transformers' eager generate, on a sample.",
    "speedup_over_transformers": "tokens_per_second / transformers_tokens_per_second.",
    "time_to_first_token": "The median prefill, in seconds.",
    "end_to_end_speedup": "As speedup, with the prefill and its token counted.",
    "acceptance_by_depth": "Of the steps that accepted the depth before, the share that accepted "
    "this one.",
    "rejection_sampling_acceptance": "When sampling, the chance that classic rejection sampling "
    "accepts one token drawn from the head at depth 1: the sum over the vocabulary of min(p, q), "
    "averaged over the positions of a sample of the answers. Both distributions have the run's "
    "temperature and truncation; only the base model's has the repetition penalty.",
    "chain_tokens_per_step": "tokens_per_step with a chain of 1, 2, ... greedy drafts, as a "
    "serving engine verifies, found by replay on the same answers.",
    "best_chain_length": "The length with the most tokens per second for one sequence on a GPU, "
    "by an estimate of a step's time.",
    "tokens_per_step_without_loops": "tokens_per_step, leaving out the looping_answers.",
    "looping_answers": "Answers where three quarters of the last 64 8-grams came earlier.",
    "prompts": "How many answers were written: one for each turn of each conversation.",
    "skipped_prompts": "Turns that were not asked, since their prompt or an earlier one of their "
    "conversation fills the model's context.",
    "equal_to_plain": "How many of them have plain decoding's tokens.",
    "new_tokens": "The answers' tokens, with their first ones and their stop tokens.",
    "steps": "Base-model passes after the prefill, summed over the answers.",
    "step_ends": "How many of the steps ended for each cause.",
    "lossy": "Whether the acceptance rule changes the base model's distribution.",
    "log_likelihood": "Of a lossy run: the base model's log-probability of the answers' tokens, "
    "from its raw logits, as a mean in nats. plain_log_likelihood is that of plain decoding's.",
    "accuracy": "Of a lossy run: the share of the graded_answers that end in their reference's "
    "final answer. plain_accuracy is that of plain decoding's.",
    "intervals": "95% percentile intervals, from a bootstrap over the "
    "conversations. They say nothing of how timings vary between runs.",
    "drafting_share": "The share of a step's time that goes to drafting its tree, timed apart "
    "from the answers, at the end of the last one.",
    "why_not_captured": "If the steps ran on a GPU without CUDA graphs, the model's reason. The "
    "host then bounds every speed, and the speedup says little about a serving engine.",
    "startup_seconds": "Allocating, compiling and capturing, which no other figure counts.",
}

# Null unless a run is lossy, and then in every table
COSTS = ("log_likelihood", "plain_log_likelihood", "accuracy", "plain_accuracy")
# What earlier releases did not record
EARLIER = {"invariant": False, "verifier": {"kind": "exact"}, "lossy": False}
# Every file of this version has these. Keys that were added later are optional.
REQUIRED = ("tokens_per_step", "speedup", "groups", "answers", "tree", "model", "batch_size")


def read_results(source: Path) -> dict[str, Any]:
    """A results file, or the one in a run's folder."""
    path = source / NAME if source.is_dir() else source
    results = read_versioned(path, FORMAT_VERSION)
    if missing := [key for key in REQUIRED if key not in results]:
        raise InputError(f"{path} is not the result of an evaluation: it lacks {missing[0]}.")
    return EARLIER | results
