"""Prompts in, results out: checking what the caller asks for and handing it to the scheduler."""

import logging
import secrets
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, overload

import torch

from drafthead.decoding.batch import Request
from drafthead.decoding.builder_check import try_builder
from drafthead.decoding.planning.planner import Planner
from drafthead.decoding.result import Result, make_result
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.scheduler import Scheduler, SequenceOutput
from drafthead.decoding.trees import TreeBuilder, is_automatic, make_tree
from drafthead.decoding.verification.sampled_drafts import check_can_sample
from drafthead.decoding.verification.verifiers import VerifierSettings, make_verifier
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, require_count, require_flag
from drafthead.kernels import ops
from drafthead.memory import explain_oom
from drafthead.models.base import check_no_overflow
from drafthead.models.chat.detokenizer import Detokenizer
from drafthead.models.chat.messages import normalize_messages
from drafthead.models.chat.tokenizer import Chat, Messages
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

Prompt = str | Messages | Sequence[int]
MAX_SEED = 2**63 - 1
PLAIN_IS_FASTER = (
    "Drafting is not expected to be faster than plain decoding at batch %d; to draft anyway, set "
    "tree.nodes."
)


class TreeDecoder:
    """Decodes with a head, or plainly with none. By default the output is the same either way."""

    @explain_oom("loading")
    def __init__(
        self,
        base: Pretrained,
        head: Drafter | None = None,
        tree: Mapping[str, Any] | None = None,
        allow_other_base: bool = False,
        lookup: bool = False,
        invariant: bool = False,
        verifier: VerifierSettings = None,
    ) -> None:
        self.base, model, self.verifier = base, base.model, make_verifier(verifier)
        if not isinstance(head, Drafter | None):
            raise InputError(f"head must be a head, its path or None, not {type(head).__name__}.")
        require_flag("invariant", invariant)
        if invariant and model.device.type == "cuda" and not ops.uses_triton(model.device):
            raise InputError("On a GPU, invariant needs the Triton kernels, which do not run here.")
        if invariant and (reason := model.why_not_invariant):
            raise InputError(f"{model.spec.name} cannot be invariant: {reason}.")
        self.head_parameters = 0
        if head is not None:
            head.check_base(base, allow_other_base)
            head = head.for_decoding(model)
            self.head_parameters = head.count_parameters()
        self._head, self.lookup, self.invariant = head, lookup, invariant
        first, self._planner = make_tree(tree, model.device, head, lookup), None
        check_can_sample(first, self.verifier)
        if is_automatic(tree) and (head or lookup):
            self._planner = Planner(model, head, lookup, invariant, self.verifier.replayable)
            first = self._planner.tree()
        self._plain_sizes: set[int] = set()  # batch sizes that PLAIN_IS_FASTER has named
        self.scheduler = Scheduler(self._runner(first))
        self._lock = threading.Lock()  # one thread at a time uses the scheduler
        if not self.tree.is_built_in:
            with self._exclusive():
                try_builder(self.scheduler.runner)

    @property
    def tree(self) -> TreeBuilder:
        """An automatic one is that of the latest call."""
        return self.scheduler.runner.tree

    @property
    def head(self) -> Drafter | None:
        """The frozen copy, unless the tree has no room for a draft."""
        return self.scheduler.runner.head

    def _runner(self, tree: TreeBuilder) -> Runner:
        head, base = self._head if tree.nodes > 1 else None, self.base
        return Runner(base.model, head, tree, base.chat.stop_ids, self.invariant, self.verifier)

    def reset_prefix_cache(self) -> None:
        """Make the next call prefill its whole prompts, as a timed one must."""
        with self._lock:
            self.scheduler.prefix_cache.reset()

    def size_tree(self, prompts: Sequence[Sequence[int]], batch_size: int) -> None:
        """Give an automatic tree the size that it would have in decoding these. Not public."""
        with self._exclusive():
            self._resize_tree([Request(ids, 1) for ids in prompts], batch_size)

    def insist_on_drafts(self) -> None:
        """For a command that measures drafts: make them even if they never pay. Not public."""
        if self._planner and self._planner.tree().nodes == 1:
            self._planner.has_fixed_budget = True
            self.use_tree(self._planner.tree())

    def use_tree(self, tree: TreeBuilder) -> None:
        """One of an automatic tree's sizes, until the next call. Not public."""
        if self._planner and tree != self.tree:
            self.scheduler.runner = self._runner(tree)

    def _resize_tree(self, requests: Sequence[Request], batch_size: int) -> None:
        """Give an automatic tree the size for this call."""
        if self._planner and requests:
            length = sum(len(r.prompt) for r in requests) // len(requests)
            size = min(batch_size, len(requests))
            self.use_tree(self._planner.tree(size, length))
            if self.tree.nodes == 1 and size not in self._plain_sizes:
                self._plain_sizes.add(size)
                log.info(PLAIN_IS_FASTER, size)

    @overload
    def generate(self, prompts: str | Messages, **settings: Any) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Result]: ...
    def generate(  # type: ignore[misc]
        self,
        prompts: str | Messages | Sequence[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        logprobs: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        seed: int | Sequence[int] | None = None,
        batch_size: int = 16,
        trace: bool = False,
    ) -> Result | list[Result]:
        """One result for each prompt: a user's message, a list of messages, or token ids.

        A lone string or list of messages gives a lone result. `seed` has one entry for each prompt,
        or is an integer s, meaning s + i for prompt i, or None for fresh seeds. The repetition
        penalty defaults to that of the model's generation config. `trace` keeps each step's tree.
        `tools` and `chat_template_kwargs` go to the chat template. docs/api.md has the rest.
        """
        require_count("batch_size", batch_size)
        require_flag("trace", trace)
        sampling = self._sampling(
            temperature, top_k, top_p, repetition_penalty, min_p, stop, stop_token_ids, ignore_eos
        )
        chat = self.base.chat.with_options(tools, chat_template_kwargs)
        if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
            raise InputError("generate takes a string, a list of messages, or a list of prompts.")
        lone = isinstance(prompts, str) or _is_chat(prompts)
        listed = [prompts] if lone else prompts
        encoded = [self._encode(chat, prompt, f"Prompt {i + 1}") for i, prompt in enumerate(listed)]
        requests = self._requests(encoded, max_new_tokens, seed, sampling, logprobs)
        texts = [Detokenizer(chat.decode, sampling.stop) for _ in requests]
        on_tokens = (lambda index, tokens: texts[index].push(tokens)) if sampling.stop else None
        answers = {index: SequenceOutput([], []) for index in range(len(requests))}
        with self._exclusive():
            self._resize_tree(requests, batch_size)
            wanted = requests if max_new_tokens else []
            for finished in self.scheduler.run(wanted, batch_size, on_tokens, trace):
                answers |= finished
            results = [
                self._result(request, answers[index], max_new_tokens, trace)
                for index, request in enumerate(requests)
            ]
        return results[0] if lone else results

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        logprobs: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> Generator[str, None, Result]:
        """Yield the text that `generate` gives for one prompt, as each step accepts it.

        The generator returns the result. It may be paused or dropped while other calls are made.
        """
        sampling = self._sampling(
            temperature, top_k, top_p, repetition_penalty, min_p, stop, stop_token_ids, ignore_eos
        )
        chat = self.base.chat.with_options(tools, chat_template_kwargs)
        ids = self._encode(chat, prompt, "The prompt")
        (request,) = self._requests([ids], max_new_tokens, seed, sampling, logprobs)
        return self._stream(request, max_new_tokens)  # so that errors come at the call

    def _stream(self, request: Request, max_new_tokens: int) -> Generator[str, None, Result]:
        chat, sampling = self.base.chat, request.sampling
        text, stop_ids = Detokenizer(chat.decode, sampling.stop), sampling.stop_ids(chat.stop_ids)
        steps = self.scheduler.run(
            [request] if max_new_tokens else [],
            batch_size=1,
            on_tokens=lambda _, tokens: text.push([t for t in tokens if t not in stop_ids]),
        )
        answers, shown = {0: SequenceOutput([], [])}, 0
        with closing(steps):
            with self._exclusive():  # never held while the caller has control
                self._resize_tree([request], 1)
                finished = next(steps, None)
            while finished is not None:
                answers |= finished
                if not text.stopped and (piece := text.take()):
                    shown += len(piece)
                    yield piece
                with self._exclusive():
                    finished = next(steps, None)
        with self._exclusive():
            result = self._result(request, answers[0], max_new_tokens)
        if rest := result.text[shown:]:
            yield rest
        return result

    def _result(
        self, request: Request, answer: SequenceOutput, max_new_tokens: int, traced: bool = False
    ) -> Result:
        result = make_result(self.base.chat, request, answer, max_new_tokens, traced)
        check_no_overflow(self.base.model, request.prompt, result.token_ids)
        return result

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Take the lock, and disable autocast and inference mode: the buffers are reused."""
        device = self.base.model.device.type
        with (
            self._lock,
            torch.inference_mode(False),
            torch.autocast(device, enabled=False),
            explain_oom("decoding"),
        ):
            yield

    def _sampling(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        penalty: float | None,
        *rest: Any,
    ) -> Sampling:
        penalty = self.base.repetition_penalty if penalty is None else penalty
        sampling = Sampling(temperature, top_k, top_p, penalty, *rest)
        for token in sampling.stop_token_ids:
            require_count("Each of stop_token_ids", token, 0, self.base.model.spec.vocab_size - 1)
        if not sampling.stop:
            return sampling
        # The text leaves special tokens out, so a stop string that names one stops at that token.
        added = self.base.chat.tokenizer.added_tokens_decoder.items()
        named = [i for i, token in added if token.special and token.content in sampling.stop]
        return replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *named))

    def _requests(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        seed: Any,
        sampling: Sampling,
        logprobs: bool,
    ) -> list[Request]:
        require_count("max_new_tokens", max_new_tokens, least=0)
        require_flag("logprobs", logprobs)
        context = self.base.model.context_length
        return [
            Request(ids, min(max_new_tokens, context - len(ids)), own_seed, sampling, logprobs)
            for ids, own_seed in zip(prompts, _seeds(seed, len(prompts)), strict=True)
        ]

    def encode(self, prompt: Any, name: str = "The prompt") -> list[int]:
        """A prompt's token ids, checked against the model's vocabulary and context."""
        return self._encode(self.base.chat, prompt, name)

    def _encode(self, chat: Chat, prompt: Any, name: str) -> list[int]:
        model, at_least = self.base.model, ""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        elif hasattr(prompt, "tolist"):  # a tensor or an array
            prompt = prompt.tolist()
        elif isinstance(prompt, bytes | bytearray):
            raise InputError(f"{name} is bytes; decode it to a string.")
        if isinstance(prompt, Sequence) and all(isinstance(item, Integral) for item in prompt):
            ids = [int(item) for item in prompt]
        elif _is_chat(prompt):
            try:
                messages = normalize_messages(prompt)
            except InputError as error:
                raise InputError(f"{name} is not a chat: {str(error).rstrip('.')}.") from error
            (ids,), at_least = chat.encode_prompts([messages], model.context_length), "at least "
        else:
            raise InputError(
                f"{name} must be a string, a list of messages, or a list of token ids; "
                "a lone list of ids goes inside a list of prompts."
            )
        if not ids:
            raise InputError(f"{name} is empty.")
        if len(ids) >= model.context_length:
            raise InputError(
                f"{name} has {at_least}{len(ids)} tokens, which leaves no room for an answer in "
                f"the model's context of {model.context_length}."
            )
        if min(ids) < 0 or max(ids) >= model.spec.vocab_size + model.image_count:
            raise InputError(f"{name} has a token id outside 0 to {model.spec.vocab_size - 1}.")
        return ids


def _is_chat(prompt: Any) -> bool:
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    return is_list and all(isinstance(item, Mapping) for item in prompt)


def _seeds(seed: Any, count: int) -> list[int]:
    if seed is None:
        return [secrets.randbits(53) for _ in range(count)]  # what survives as a JSON number
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if not isinstance(seed, Sequence):
        require_count("seed", seed, least=0, most=MAX_SEED - count)
        return [int(seed) + i for i in range(count)]
    if len(seed) != count:
        raise InputError(f"Give as many seeds as prompts: {count}, not {len(seed)}.")
    for own in seed:
        require_count("Each seed", own, least=0, most=MAX_SEED)
    return [int(own) for own in seed]
