"""Tree builders, which choose among the candidates, and their settings."""

import inspect
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from drafthead.classes import TARGET, construct, import_class, path_of
from drafthead.decoding.early_stop import StoppingSearch, children_at
from drafthead.decoding.expansion import expand
from drafthead.drafters.base import Drafter
from drafthead.drafters.search import Embed, Roots, new_pool
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.kernels.cuda_graphs import NEEDED_BUILD, has_conditional_nodes
from drafthead.kernels.structs import Tree
from drafthead.models.cache import MAX_DEPTH

log = logging.getLogger(__name__)

AUTO = "auto"
MAX_NODES, MAX_WIDTH, MAX_CHAINS = 1024, 64, 16
MAX_PATH = 15  # tokens after the root; a longer path takes larger tiles, in the head and the model
FIXED_BUDGET = {"cuda": 64, "cpu": 8}  # the nodes of an automatic tree that is not planned
# Up to so many nodes: the default width, and the share of the head's usual depth. A small tree has
# no use for the wide, deep search that a large one repays.
SEARCHES = ((4, 2, 0.5), (8, 4, 0.5), (16, 6, 0.8), (32, 10, 1.0), (MAX_NODES, 16, 1.0))


@dataclass(frozen=True)
class Lookup:
    chains: int = 3
    length: int = 24
    doubt: float = 3.0  # the pseudocount of `offer_chains`, fitted as docs/how-it-works.md says

    def __post_init__(self) -> None:
        require_count("Lookup's chains", self.chains, most=MAX_CHAINS)
        require_count("Lookup's length", self.length, most=MAX_DEPTH)


class TreeBuilder(ABC):
    """A subclass is a frozen dataclass, whose fields are its settings."""

    kind: ClassVar[str]
    nodes: int  # the most that a tree holds, with its root
    width: int
    depth: int  # the most tokens that the head drafts on a path
    lookup: Lookup | None = None

    def __post_init__(self) -> None:
        if lacking := [size for size in ("nodes", "width", "depth") if size not in dir(self)]:
            raise InputError(f"The tree builder {path_of(type(self))} has no {lacking[0]}.")
        require_count("tree.width", self.width, most=MAX_WIDTH)
        require_count("tree.depth", self.depth, most=MAX_DEPTH)
        require_count("tree.nodes", self.nodes)
        if self.nodes > MAX_NODES:
            raise InputError(
                f"The tree would hold {self.nodes} nodes, and the most is {MAX_NODES}."
            )
        if not isinstance(self.lookup, Lookup | None):
            raise InputError("lookup is a setting of the decoder, and not of its tree.")

    @abstractmethod
    def build(self, head: Drafter | None, embed: Embed, roots: Roots) -> Tree: ...

    def reach(self, head: Drafter | None) -> int:
        """The greatest depth of a node."""
        return max(self.depth if head else 0, self.lookup.length if self.lookup else 0)

    def _children(self, depth: int) -> int:
        """How many of the head's best tokens can follow a node at that depth."""
        return self.width

    def fitted_to(self, head: Drafter) -> "TreeBuilder":
        """This tree, cut with a message to what the head can draft."""
        depth = min(self.depth, head.max_depth or MAX_DEPTH)
        width = min(self.width, head.vocab_size)
        if depth < self.depth:
            log.warning("The head drafts %d tokens at most, so tree.depth is cut to that.", depth)
        if width < self.width:
            log.warning("The head knows %d tokens, so tree.width is cut to that.", width)
        cut = {k: v for k, v in (("width", width), ("depth", depth)) if v != getattr(self, k)}
        if fixed := cut.keys() - {field.name for field in fields(self)}:  # type: ignore[arg-type]
            raise InputError(
                f"The tree builder {path_of(type(self))} has a fixed {min(fixed)}, which is more "
                "than the head can draft."
            )
        return replace(self, **cut)  # type: ignore[type-var]

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__ == __name__

    def describe(self) -> dict[str, Any]:
        sizes = {"nodes": self.nodes, "width": self.width, "depth": self.depth}
        if self.is_built_in:
            return {"kind": self.kind, **sizes}
        own = {k: v for k, v in vars(self).items() if isinstance(v, str | int | float | list)}
        return {"kind": path_of(type(self)), **sizes, **own}


@dataclass(frozen=True)
class BestFirst(TreeBuilder):
    """The `nodes` most probable of all the candidates, the head's and lookup's alike."""

    kind = "best_first"
    nodes: int
    width: int
    depth: int
    lookup: Lookup | None = None
    min_confidence: float = 0.0  # see `StoppingSearch`

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("tree.min_confidence", self.min_confidence, most=1, zero=True)

    def build(self, head: Drafter | None, embed: Embed, roots: Roots) -> Tree:
        lookup, most = self.lookup, max(self.nodes - 1, 1)  # nothing deeper or wider fits the tree
        spare = lookup.chains * lookup.length if lookup else 0
        sizes = min(self.width, most), min(self.depth, most), spare
        if head is None:
            pool = new_pool(roots, 1 + spare)
        elif self.min_confidence:
            pool = StoppingSearch(head, roots, *sizes, self.min_confidence).run(embed)
        else:
            pool, _ = expand(head, embed, roots, *sizes)
        if lookup and roots.history:
            chains, matched = ops.find_chains(roots.history, lookup.chains, lookup.length)
            ops.offer_chains(pool, chains, matched, lookup.doubt)
        return ops.select_tree(pool, min(self.nodes, pool.scores.shape[1]), self.reach(head))

    def _children(self, depth: int) -> int:
        return children_at(depth, self.width) if self.min_confidence else self.width

    def fitted_to(self, head: Drafter) -> TreeBuilder:
        if self.min_confidence and not head.can_stop_early:
            log.warning("The head has a search of its own, so tree.min_confidence is left out.")
            return replace(self, min_confidence=0.0).fitted_to(head)
        return super().fitted_to(head)

    def describe(self) -> dict[str, Any]:
        described = super().describe() | {"min_confidence": self.min_confidence}
        return {key: value for key, value in described.items() if key != "min_confidence" or value}


@dataclass(frozen=True)
class Beam(TreeBuilder):
    """The paper's beam search: the `width` best paths of `depth` tokens, prefixes merged."""

    kind = "beam"
    width: int
    depth: int

    @property
    def nodes(self) -> int:  # type: ignore[override]
        return 1 + self.width * self.depth

    def build(self, head: Drafter | None, embed: Embed, roots: Roots) -> Tree:
        assert head is not None, "without a head or lookup, decoding is plain"
        pool, ends = expand(head, embed, roots, self.width, self.depth)
        beams = [ends]
        for _ in range(self.depth):
            beams.append(pool.parents.gather(1, beams[-1]))
        on_beams = torch.cat(beams, dim=1)
        scores = torch.full_like(pool.scores, -math.inf).scatter(
            1, on_beams, pool.scores.gather(1, on_beams)
        )
        return ops.select_tree(pool._replace(scores=scores), self.nodes, self.depth)


def root_only(tokens: Tensor) -> Tree:
    """Plain decoding's tree, for roots [B, 1]."""
    zeros, ones = torch.zeros_like(tokens), torch.ones_like(tokens, dtype=torch.bool)
    return Tree(tokens, zeros, zeros, ones, ones[..., None])


def deepest(head: Drafter | None, nodes: int) -> int:
    """The depth of a search that stops early."""
    return max(min(nodes - 1, MAX_PATH, (head and head.max_depth) or MAX_PATH), 1)


def is_automatic(settings: Mapping[str, Any] | None) -> bool:
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    return given in ({}, {"kind": AUTO})


def make_tree(
    settings: Mapping[str, Any] | None,
    device: torch.device,
    head: Drafter | None = None,
    lookup: bool = False,
) -> TreeBuilder:
    """From settings such as `{"kind": "beam", "width": 4}`. What is absent or None is a default.

    An automatic tree gets a fixed size here, and that for each call from a `Planner`.
    """
    require_flag("lookup", lookup)
    if not isinstance(settings, Mapping | None):
        raise InputError(f'tree must be a mapping such as {{"nodes": 64}}, not {settings!r}.')
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    if TARGET in given:
        return _from_target(given, head, lookup)
    kind, own = given.pop("kind", AUTO), {"nodes", "width", "depth", "min_confidence"}
    keys = {AUTO: own, BestFirst.kind: own, Beam.kind: {"width", "depth"}}
    if not isinstance(kind, str) or kind not in keys:
        raise InputError(f"The tree kind must be auto, best_first or beam, not {kind!r}.")
    if kind == AUTO and not given:
        given = {"nodes": FIXED_BUDGET[device.type]}
    if unknown := given.keys() - keys[kind]:
        known = ", ".join(sorted(keys[kind]))
        raise InputError(f"The {kind} tree has no setting {min(unknown)!r}, only {known}.")
    usual = (
        Drafter.usual_depth if head is None else min(head.usual_depth, head.max_depth or MAX_DEPTH)
    )
    tree: TreeBuilder
    if kind == Beam.kind:
        if lookup:
            raise InputError("Lookup competes for a node budget, so it needs the best_first tree.")
        tree = Beam(**{"width": 4, "depth": min(4, usual)} | given)
    else:
        nodes = given.setdefault("nodes", 64 if device.type == "cuda" else 16)
        require_count("tree.nodes", nodes, most=MAX_NODES)
        width, share = next((w, s) for most, w, s in SEARCHES if nodes <= most)
        chains = Lookup(length=min(Lookup.length, nodes - 1)) if lookup and nodes > 1 else None
        depth = max(round(usual * share), 1)
        if given.get("min_confidence") and (head is None or head.can_stop_early):
            depth = deepest(head, nodes)
            if head and device.type == "cuda" and not has_conditional_nodes(device):
                log.warning("On a GPU, tree.min_confidence saves time only with %s.", NEEDED_BUILD)
        tree = BestFirst(**{"width": width, "depth": depth} | given, lookup=chains)
    return tree if head is None else tree.fitted_to(head)


def _from_target(given: dict[str, Any], head: Drafter | None, lookup: bool) -> TreeBuilder:
    """A builder from outside the package. A `kind` is left over from the group's default."""
    given.pop("kind", None)
    target = given.pop(TARGET)
    path = path_of(target) if isinstance(target, type) else str(target)
    cls = import_class(path, TreeBuilder, "tree builder")
    if not hasattr(cls, "__dataclass_fields__"):
        raise InputError(f"The tree builder {path} must be a dataclass.")
    if lookup:
        if "lookup" not in inspect.signature(cls).parameters:
            raise InputError(f"The tree builder {path} has no field for lookup.")
        given["lookup"] = Lookup()
    tree = construct(cls, "tree", given)
    TreeBuilder.__post_init__(tree)  # the limits hold even if it has its own
    tree = tree if head is None else tree.fitted_to(head)
    require_count(f"The reach of {path}", tree.reach(head), least=0, most=MAX_DEPTH)
    return tree
