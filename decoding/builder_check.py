"""Trying a tree builder from outside the package once, before any output depends on it."""

from collections.abc import Iterator

import torch

from drafthead.classes import path_of
from drafthead.decoding.batch import Request
from drafthead.decoding.prefill.prefiller import prefilled
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.errors import InputError
from drafthead.kernels.structs import Tree


@torch.no_grad()
def try_builder(runner: Runner) -> None:
    """A step trusts its tree: a larger one writes past the cache, and a deeper one sees wrongly."""
    tree = runner.draft(prefilled(runner, Request([0], 1)), SamplingMode())
    if fault := next(_faults(tree, runner.tree.nodes, runner.depth), None):
        raise InputError(f"The tree builder {path_of(type(runner.tree))} {fault}.")


def _faults(tree: Tree, nodes: int, depth: int) -> Iterator[str]:
    if not isinstance(tree, Tree):
        yield f"must return a Tree from build, not a {type(tree).__name__}"
    parents, depths, valid, mask = (field[0].tolist() for field in tree[1:5])
    if len(parents) > nodes:
        yield f"builds {len(parents)} nodes, but its nodes is {nodes}"
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        if not 0 <= parent < (node if valid[node] else len(parents)):
            yield "must put each parent before its children"
        paths.append([*paths[parent], node] if parent < node else [node])
    if (deepest := max(map(len, paths)) - 1) > depth:
        yield f"builds a path of {deepest} tokens, but its depth is {depth}"
    for node, (path, own_depth, sees) in enumerate(zip(paths, depths, mask, strict=True)):
        if node and not valid[node]:  # which is then never accepted
            if not sees[node]:
                yield "must let an unused slot see itself"
        elif own_depth != len(path) - 1 or [i for i, seen in enumerate(sees) if seen] != path:
            yield "builds depths or a mask that do not follow from its parents"
