"""`check_drafter`: what every drafter must do."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drafthead.classes import path_of
from drafthead.data.corpus import Corpus
from drafthead.decoding.batch import Batch, Request
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.expansion import expand
from drafthead.decoding.prefill.prefiller import prefilled
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.decoding.trees import BestFirst
from drafthead.drafters.base import Drafter, call_begin, call_step
from drafthead.drafters.search import Embed, Roots, reorder
from drafthead.drafters.storage.loading import import_drafter
from drafthead.errors import InputError
from drafthead.eval.replay.replayer import replay
from drafthead.kernels import ops
from drafthead.kernels.host_syncs import HostSyncs
from drafthead.kernels.structs import Candidates, Tree
from drafthead.loading import load_head
from drafthead.models.hardware import pick_device
from drafthead.testing.harness import Harness, random_prompts, tiny_base
from drafthead.training.objective import to_draft_ids

ROUNDING = 2e-4  # of a log-probability in fp32, between two orders of summing


def check_drafter(
    drafter: type[Drafter] | str,
    options: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device | None = None,
) -> list[str]:
    """Try a drafter, a class or its import path, on a tiny random Llama of three layers.

    Returns what was found to hold. The first fault is an `InputError` that names it.
    """
    if not isinstance(drafter, type | str) or not isinstance(options, Mapping | None):
        raise InputError("check_drafter takes a drafter's class, then a mapping of its options.")
    cls = import_drafter(drafter if isinstance(drafter, str) else path_of(drafter))
    if isinstance(drafter, type) and cls is not drafter:
        raise InputError(f"{path_of(cls)} now names another class, so a saved head would get that.")
    device = pick_device(device)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        harness = Harness(tiny_base(device), cls, options or {})
        for check in CHECKS:
            if fault := next(check(harness), None):
                raise InputError(f"{cls.__name__} {fault}.")
    return [str(check.__doc__) for check in CHECKS]


# Each check yields its faults.


@torch.no_grad()
def shapes(harness: Harness) -> Iterator[str]:
    """Its states and logits have the right shapes."""
    model, head = harness.model, harness.head
    tokens = torch.tensor(random_prompts(5), device=model.device)
    positions = torch.arange(5, device=model.device)[None]
    _, features = model.forward(tokens, positions, layers=head.layers)
    begun = call_begin(head, model.embed, features, tokens, tokens, positions)
    yield from _state_faults("begin", begun)
    state, context = begun
    roots = Roots(tokens, reorder(state, positions), context)
    for depth in range(harness.depth if head.step is not None else 0):
        stepped = call_step(head, model.embed, reorder(state, positions), tokens, depth, context)
        yield from _state_faults("step", stepped)
        state = stepped[0]
    paths = tokens[..., None].repeat(1, 1, harness.depth)
    unrolled = list(head.unroll_for_training(model.embed, roots, paths))
    if [x.shape[:-1] for x in unrolled] != [(1, 5)] * harness.depth:
        yield "must give one tensor of vectors [B, N, E] for each depth"
    for depth, vectors in enumerate(unrolled):
        if (got := head.output(depth).shape) != (want := (head.vocab_size, vectors.shape[-1])):
            yield f"has an output matrix of the shape {tuple(got)}, where its vectors need {want}"


def _state_faults(method: str, out: Any) -> Iterator[str]:
    if not (isinstance(out, tuple) and len(out) == 2 and isinstance(out[0], tuple)):
        yield f"must return a pair from {method}, whose first is a tuple of tensors"
    if not all(isinstance(part, Tensor) and part.shape[:2] == (1, 5) for part in out[0]):
        yield f"returns a state from {method} with a part that is not a tensor [B, N, ...]"


@torch.no_grad()
def capturable(harness: Harness) -> Iterator[str]:
    """It reads and makes no tensor's value on the host, which a CUDA graph forbids."""
    runner = TreeDecoder(harness.base, harness.head, harness.tree).scheduler.runner
    batch = _started(runner, *harness.text.example(0))
    with ops.using("twins"), HostSyncs(harness.model.device) as syncs:
        runner.step(batch, SamplingMode())
    for call in syncs.found:
        yield f"reads or makes a value on the host ({call}), which a CUDA graph cannot capture"


def learns(harness: Harness) -> Iterator[str]:
    """Its loss falls in training."""
    first, *_, last = harness.train()
    if not last < first:
        yield f"does not learn: its loss went from {first:.3g} to {last:.3g}"


def causal(harness: Harness) -> Iterator[str]:
    """A later token, or another example, changes no earlier logit."""
    other, prompt, answer = random_prompts(6, 4, 12)
    changed = [*answer[:7], 3 + (answer[7] + 1) % 40, *answer[8:]]
    before = harness.logits(Corpus.of([(prompt, answer)]))
    after = harness.logits(Corpus.of([(other, other), (prompt, changed)]))[:, 5:]
    for d in range(harness.depth):  # start s has read the answer up to token s + d
        if not torch.allclose(after[d, : 7 - d], before[d, : 7 - d], 0, ROUNDING):
            yield f"lets a later token, or another packed example, change a logit at depth {d}"
    if not (after[:, 8] - before[:, 8]).abs().max() > 1e-2:
        yield "gives the same logits whatever the text"


@dataclass(frozen=True)
class _RecordingPools(BestFirst):
    pools: list[Candidates] = field(default_factory=list)

    def build(self, head: Any, embed: Embed, roots: Roots) -> Tree:
        self.pools.append(expand(head, embed, roots, self.width, self.depth)[0])
        return ops.select_tree(
            self.pools[-1], min(self.nodes, self.pools[-1].scores.shape[1]), self.depth
        )


def _started(runner: Runner, prompt: Sequence[int], answer: Sequence[int]) -> Batch:
    return prefilled(runner, Request(prompt, len(answer)))


@torch.no_grad()
def consistent(harness: Harness) -> Iterator[str]:
    """Its logits are the same in training and in decoding."""
    model, tree = harness.model, _RecordingPools(**harness.tree)  # type: ignore[arg-type]
    head = harness.head.for_decoding(model)
    runner, rows = Runner(model, head, tree, ()), to_draft_ids(head, model.device).tolist()
    for index in range(3):
        batch = _started(runner, *harness.text.example(index))
        while not batch.text.done:
            *before, root = batch.text.tokens[0, : int(batch.text.lengths) + 1].tolist()
            runner.step(batch, SamplingMode())
            tokens, parents, scores = (x[0].tolist() for x in tree.pools.pop())
            paths = [[root]]
            for token, parent in zip(tokens[1:], parents[1:], strict=True):
                paths.append([*paths[parent], token])
            # The pool lists each expanded node's children together.
            expanded = [paths[parent] for parent in parents[1 :: tree.width]]
            padded = [(before, (path + [root] * tree.depth)[: tree.depth + 1]) for path in expanded]
            trained = harness.logits(Corpus.of(padded))[:, :: tree.depth].log_softmax(-1).cpu()
            for node, parent in enumerate(parents[1:], 1):
                depth = len(paths[parent]) - 1
                want = trained[depth, (node - 1) // tree.width, rows[tokens[node]]]
                if not (gap := abs(scores[node] - scores[parent] - want)) <= ROUNDING:
                    yield f"differs by {gap:.2g} between training and decoding, at depth {depth}"


def stored(harness: Harness) -> Iterator[str]:
    """A saved head loads as it was."""
    with tempfile.TemporaryDirectory() as folder:
        harness.head.save_pretrained(folder)
        try:
            loaded = load_head(folder, allow_code=True).to(harness.model.device)
        except InputError as error:
            cause = str(error).replace(folder, "the saved head").rstrip(".")
            yield f"must pass all its options on to Drafter.__init__ ({cause})"
    loaded.attach(harness.model)
    if not torch.equal(harness.logits(harness.text), harness.logits(harness.text, loaded)):
        yield "has other logits once it is saved and loaded: an option or a tensor is not stored"


def lossless(harness: Harness) -> Iterator[str]:
    """Its output is plain decoding's, and its steps are the same alone and in a batch."""
    base, prompts = harness.base, [harness.text.example(0)[0], *random_prompts(1, 300, 7)]
    for sampling in ({}, {"temperature": 0.7, "top_k": 20}):
        settings = {"max_new_tokens": 20, "seed": 5, **sampling}
        plain = TreeDecoder(base).generate(prompts, **settings)
        for lookup in (False, True):
            decoder = TreeDecoder(base, harness.head, harness.tree, lookup=lookup)
            alone, together = (decoder.generate(prompts, batch_size=n, **settings) for n in (1, 3))
            if [r.token_ids for r in alone] != [r.token_ids for r in plain]:
                yield "changes the output, so it must be writing into the base model's tensors"
            if together != alone:
                yield "drafts differently in a batch than alone"


def replayed(harness: Harness) -> Iterator[str]:
    """Training's checks count the steps that decoding takes."""
    text = harness.text
    for lookup in (False, True):
        decoder = TreeDecoder(harness.base, harness.head, harness.tree, lookup=lookup)
        live = decoder.generate([text.example(i)[0] for i in range(len(text))], max_new_tokens=24)
        assert decoder.head is not None
        if replay(harness.model, decoder.head, decoder.tree, text) != [r.runs for r in live]:
            yield "drafts differently from many positions at once than from one"


# In this order: those after `learns` get the head that it has trained.
CHECKS: tuple[Callable[[Harness], Iterator[str]], ...] = (
    shapes,
    capturable,
    learns,
    causal,
    consistent,
    stored,
    lossless,
    replayed,
)
