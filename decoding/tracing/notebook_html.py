"""HTML for notebooks: an answer coloured by step, and a tree. All text is escaped."""

import unicodedata
from collections.abc import Mapping, Sequence
from html import escape

from drafthead.decoding.tracing.causes import CAUSES

GREEN, BLUE, GREY = "34,160,90", "50,120,220", "128,128,128"  # they suit light and dark themes
ROW, CHARACTER, GAP = 22, 7.3, 24  # pixels; the font is monospace, 12 high
LONGEST_LABEL = 24
SHOWN = {" ": "\N{MIDDLE DOT}", "\n": "\\n", "\t": "\\t"}
# The classes keep MathJax from reading $...$ as a formula.
OPEN = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'


def answer(
    heading: str, first: str, steps: Sequence[tuple[str, int, str]], causes: Mapping[str, int]
) -> str:
    """`first` is plain. Each of `steps` has its text, its number of tokens and its drawn tree."""
    spans, trees = [escape(first)], []
    for index, (text, run, drawn) in enumerate(steps):
        style = f"background:rgba({GREEN},{min(run - 1, 8) * 0.07:.2f})"
        style += f";border-left:1px solid rgb({GREY})"
        title = f"trace[{index}]: +{run}"
        spans.append(f'<span title="{title}" style="{style}">{escape(text)}</span>')
        shown = escape(_visible(text))
        trees.append(f"<details><summary>{title} <code>{shown}</code></summary>{drawn}</details>")
    page = f"{OPEN}<p><b>{escape(heading)}</b></p>"
    page += f'<p style="white-space:pre-wrap;text-align:left">{"".join(spans)}</p>'
    if trees:
        page += "<p><small>A bar starts each step. The darker, the more tokens.</small></p>"
        page += _causes(causes) if causes else ""
        page += f"<details><summary>The trees</summary>{''.join(trees)}</details>"
    return page + "</div>"


def _causes(counts: Mapping[str, int]) -> str:
    rows = [("why a step ended", "steps", "setting to raise")]
    rows += [(CAUSES[k].title, str(count), CAUSES[k].setting or "") for k, count in counts.items()]
    lines = (
        "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in row)
        for tag, row in zip(["th", *["td"] * len(counts)], rows, strict=True)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def tree(labels: Sequence[str], parents: Sequence[int], accepted: Sequence[int], note: str) -> str:
    """Left to right, with the root in blue and the accepted path in green."""
    texts = [_shortened(_visible(label)) for label in labels]
    widths = [_cells(text) * CHARACTER + 10 for text in texts]
    depths, rows = _layout(parents)
    lefts = [1.0]
    for depth in range(max(depths) + 1):
        widest = max(w for w, d in zip(widths, depths, strict=True) if d == depth)
        lefts.append(lefts[-1] + widest + GAP)
    shapes: list[str] = []
    for node, (text, parent) in enumerate(zip(texts, parents, strict=True)):
        x, y = lefts[depths[node]], (rows[node] + 0.5) * ROW
        colour = BLUE if node == 0 else GREEN if node in accepted else GREY
        stroke = f'stroke="rgb({colour})" stroke-width="{1 if colour == GREY else 2}"'
        if node:
            start = f"{lefts[depths[parent]] + widths[parent]:.0f} {(rows[parent] + 0.5) * ROW:.0f}"
            bend = f"H{x - GAP / 2:.0f}V{y:.0f}H{x:.0f}"
            edge = f'<path d="M{start}{bend}" fill="none" {stroke}/>'
            shapes.insert(len(shapes) if colour == GREEN else 0, edge)  # the path lies on top
        shapes.append(
            f'<rect x="{x:.0f}" y="{y - 9:.0f}" width="{widths[node]:.0f}" height="18" rx="4" '
            f'fill="rgb({colour})" fill-opacity="{0.08 if colour == GREY else 0.3}" {stroke}/>'
            f'<text x="{x + 5:.0f}" y="{y + 4:.0f}" fill="currentColor">{escape(text)}</text>'
        )
    size = f'width="{lefts[-1]:.0f}" height="{(max(rows) + 1) * ROW}"'
    style = 'style="font:12px monospace;max-width:none"'
    note = note and f"<p><small>{escape(note)}</small></p>"
    return f"{OPEN}<svg {size} {style}>{''.join(shapes)}</svg>{note}</div>"


def _layout(parents: Sequence[int]) -> tuple[list[int], list[int]]:
    """Each node's depth and row. A first child shares its parent's row."""
    count = len(parents)
    heights = [0] * count  # the leaves under each node
    for node in range(count - 1, 0, -1):
        heights[node] = max(heights[node], 1)
        heights[parents[node]] += heights[node]
    depths, rows, used = [0] * count, [0] * count, [0] * count
    for node, parent in list(enumerate(parents))[1:]:
        depths[node], rows[node] = depths[parent] + 1, rows[parent] + used[parent]
        used[parent] += heights[node]
    return depths, rows


def _visible(text: str) -> str:
    return "".join(SHOWN.get(c, c if c.isprintable() else ascii(c)[1:-1]) for c in text)


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
