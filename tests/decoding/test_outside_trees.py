from dataclasses import dataclass

import pytest

from drafthead import Decoder, InputError
from drafthead.decoding.expansion import expand
from drafthead.decoding.trees import BestFirst, Lookup, TreeBuilder
from drafthead.kernels import ops
from tests.helpers import random_head, random_prompts


@dataclass(frozen=True)
class Chain(TreeBuilder):
    depth: int
    width = 1

    @property
    def nodes(self):
        return self.depth + 1

    def build(self, head, embed, roots):
        return ops.select_tree(expand(head, embed, roots, 1, self.depth)[0], self.nodes, self.depth)


class Inherits(BestFirst):
    pass


class Unchecked(Chain):
    def __post_init__(self):
        pass


class FarReaching(Chain):
    def reach(self, head):
        return 33


@dataclass(frozen=True)
class Misbuilt(TreeBuilder):
    """It draws a chain of four tokens, whatever it says of itself."""

    nodes: int = 5
    depth: int = 4
    masked_to: int = 4
    width = 1

    def build(self, head, embed, roots):
        return ops.select_tree(expand(head, embed, roots, 1, 4)[0], 5, self.masked_to)


@dataclass(frozen=True)
class Padded(Chain):
    """Its last slot is unused, and is its own parent."""

    sees_itself: bool = True

    def build(self, head, embed, roots):
        tree, last = super().build(head, embed, roots), self.depth
        for field in (tree.valid, tree.mask, tree.depths):
            field[:, last].zero_()
        tree.parents[:, last].fill_(last)
        tree.mask[:, last, last].fill_(self.sees_itself)
        return tree


@dataclass(frozen=True)
class FixedDepth(TreeBuilder):
    nodes, width, depth, build = 5, 1, 4, None


class NoDataclass(TreeBuilder):
    build = None


@dataclass(frozen=True)
class NoSizes(TreeBuilder):
    build = None


@pytest.mark.parametrize("target", [Chain, f"{__name__}.Chain"])
def test_a_tree_builder_from_outside_decodes(tiny, trained_head, target):
    decoder = Decoder(tiny, trained_head, {"_target_": target, "kind": "auto", "depth": 3})
    beam = Decoder(tiny, trained_head, {"kind": "beam", "width": 1, "depth": 3})
    prompts, settings = random_prompts(4, 9), {"max_new_tokens": 24, "seed": 0}
    assert decoder.generate(prompts, **settings) == beam.generate(prompts, **settings)
    assert decoder.tree.describe() == {
        "kind": f"{__name__}.Chain",
        "nodes": 4,
        "width": 1,
        "depth": 3,
    }


def test_it_is_cut_to_the_head_and_may_take_lookup(tiny):
    head = random_head(tiny, "medusa", heads=2)
    assert Decoder(tiny, head, {"_target_": Chain, "depth": 5}).tree == Chain(2)
    sizes = {"_target_": Inherits, "nodes": 8, "width": 2, "depth": 2}
    (result,) = Decoder(tiny, None, sizes, lookup=True).generate(
        [[5, 6] * 4], trace=True, max_new_tokens=30
    )
    assert any(len(step.tokens) > 1 for step in result.trace)


@pytest.mark.parametrize(
    ("settings", "lookup", "cause"),
    [
        ({"_target_": "nowhere.Tree"}, False, "Cannot import the tree builder"),
        ({"_target_": "collections.Counter"}, False, "not a tree builder"),
        ({"_target_": TreeBuilder}, False, "lacks build"),
        ({"_target_": NoDataclass}, False, "dataclass"),
        ({"_target_": NoSizes}, False, "has no nodes"),
        ({"_target_": Chain, "dpeth": 3}, False, "do not suit Chain"),
        ({"_target_": Chain, "depth": 99}, False, "tree.depth"),
        ({"_target_": Unchecked, "depth": 99}, False, "tree.depth"),
        ({"_target_": FarReaching, "depth": 3}, False, "reach .* 32"),
        ({"_target_": Chain, "depth": 3}, True, "lookup"),
        (
            {"_target_": Inherits, "nodes": 8, "width": 2, "depth": 2, "lookup": True},
            False,
            "lookup",
        ),
    ],
)
def test_a_bad_one_is_refused(tiny, settings, lookup, cause):
    with pytest.raises(InputError, match=cause):
        Decoder(tiny, None, settings, lookup=lookup)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nodes": 4}, "builds 5 nodes, but its nodes is 4"),
        ({"depth": 3}, "builds a path of 4 tokens, but its depth is 3"),
        ({"masked_to": 1}, "mask that do not follow from its parents"),
    ],
)
def test_one_whose_tree_would_change_the_output_is_refused(tiny, trained_head, settings, cause):
    with pytest.raises(InputError, match=cause):
        Decoder(tiny, trained_head, {"_target_": Misbuilt, **settings})


def test_an_unused_slot_need_only_see_itself(tiny, trained_head):
    prompts, settings = random_prompts(4, 9), {"max_new_tokens": 24, "seed": 0}
    padded = Decoder(tiny, trained_head, {"_target_": Padded, "depth": 3})
    chain = Decoder(tiny, trained_head, {"_target_": Chain, "depth": 2})
    assert padded.generate(prompts, **settings) == chain.generate(prompts, **settings)
    with pytest.raises(InputError, match="unused slot"):
        Decoder(tiny, trained_head, {"_target_": Padded, "depth": 3, "sees_itself": False})


def test_a_size_that_cannot_be_cut_to_the_head_is_refused(tiny):
    with pytest.raises(InputError, match="fixed depth"):
        Decoder(tiny, random_head(tiny, "medusa", heads=2), {"_target_": FixedDepth})


@pytest.mark.parametrize("size", [{"length": 33}, {"chains": 17}], ids=str)
def test_its_lookup_has_limits_too(size):
    with pytest.raises(InputError, match=next(iter(size))):
        Lookup(**size)
