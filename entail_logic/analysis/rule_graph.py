"""Rules as a picture: implications as trees, and rules on sets of labels as boxes.

A label that implies several others is drawn under each of them, so edges never cross. The report
lets the browser wrap the trees and boxes; a standalone picture packs them into a fixed width.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np
import rustworkx

from entail_logic.analysis.plots import TEMPLATES, Picture, estimate_text_width, to_printable
from entail_logic.logic.cardinality import CardinalityWeights, merge_cardinality_rules
from entail_logic.logic.relations import Literal, Relation
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules

# Lengths in pixels.
_PAGE_WIDTH = 1104
_LINE_HEIGHT = 25
_MAX_CENTERED_HEIGHT = 12 * _LINE_HEIGHT  # the parent of a taller subtree is aligned to its top
_EDGE_LENGTH = 30
_BLOCK_GAP = 18
_BOX_PADDING = 10
_SKYLINE_RESOLUTION = 2

_MAX_NAME_LENGTH = 40
_MAX_BOXES = 24
_MAX_BOX_MEMBERS = 60

_PREFIXES = {
    "exclusive": "at most one of",
    "exactly_one": "exactly one of",
    "at_least_one": "at least one of",
    "never": "never all of",
    "at_most": "at most {} of",
    "at_least": "at least {} of",
}
_LEGEND = {
    "hard": "An arrow points to the label that is implied.",
    "soft": "A dashed arrow is a soft rule.",
    "equivalent": "Two arrowheads join equivalent labels.",
    "repeated": "A pale label is also drawn elsewhere.",
}

type _Antecedents = dict[Literal, dict[Literal, str]]  # head -> antecedent -> the edge's CSS class


class RulePhrase(NamedTuple):
    """A rule in English. The fields are read in order, and any may be empty."""

    prefix: str
    subjects: Sequence[Literal] = ()
    verb: str = ""
    objects: Sequence[Literal] = ()
    details: str = ""  # omitted where space is short


@dataclass
class _GraphNode:
    """A label at a position. In a tree it has an edge to its `parent`."""

    literal: Literal | None  # None for plain text
    name: str
    css_class: str = ""
    x: float = 0
    y: float = 0
    parent: _GraphNode | None = None
    edge_class: str = ""
    rule_kinds: set[str] = field(default_factory=set)  # "hard" or "soft", of its incident edges

    def __post_init__(self) -> None:
        self.text = to_printable(self.name, _MAX_NAME_LENGTH)
        self.width = estimate_text_width(self.text) + 16

    @property
    def edge_kind(self) -> str:
        return "soft" if self.edge_class == "soft" else "hard"


@dataclass
class _GraphBlock:
    """A tree, or a box with a caption."""

    nodes: list[_GraphNode]
    width: float
    height: float
    caption: str = ""
    support_text: str = ""
    css_class: str = ""  # empty for a tree
    rule_indices: list[int] = field(default_factory=list)  # in the report's table of rules
    x: float = field(default=0, init=False)
    y: float = field(default=0, init=False)


class GraphSection(NamedTuple):
    """The trees or the boxes, under a heading."""

    heading: str
    legend: str
    blocks: list[_GraphBlock]


def rule_graph(rules: RuleSource | Iterable[RuleSource]) -> Picture:
    """Draw implications as trees, and rules on sets of labels as boxes.

    Parameters
    ----------
    rules : Rules, path or list of those
        The rules to draw. Of the rules on sets, the 24 with the highest support are drawn.

    Returns
    -------
    Picture
        An SVG image, which a notebook displays and `save` writes.

    Raises
    ------
    EntailError
        If the rules cannot be read.

    Examples
    --------
    >>> rule_graph("rules/toy.pl").svg[:4]
    '<svg'
    """
    return render_sections(build_sections(to_rules(rules).resolved()))


def describe_rule(rule: Relation | CardinalityWeights) -> RulePhrase:
    """Express a rule in English. `never([a, b, no(h)])` becomes "all of a, b implies h"."""
    if isinstance(rule, CardinalityWeights):
        counts = [str(rule.first + offset) for offset in range(len(rule.weights))]
        if rule.first:
            counts[0] = f"≤{counts[0]}"
        counts[-1] = f"≥{counts[-1]}"
        weights = ", ".join(map("{}→{:.2g}".format, counts, rule.weights, strict=True))
        return RulePhrase("labels per row", details=f"(a weight for each number: {weights})")
    if rule.kind == "broken":
        return RulePhrase(f"never {rule.term}, on", list(map(Literal, rule.labels)))
    if rule.kind in ("implies", "excludes"):
        return RulePhrase("", rule.literals[:1], rule.kind, rule.literals[1:])
    if premises := list(map(Literal, rule.if_labels)):
        conclusions = [Literal(label) for label in rule.labels if label not in rule.if_labels]
        verb = "implies" if len(conclusions) == 1 else "needs one of"
        return RulePhrase("all of" if len(premises) > 1 else "", premises, verb, conclusions)
    prefix = _PREFIXES[rule.kind].format(rule.count)
    if rule.over_all_labels:
        return RulePhrase(f"{prefix} all {len(rule.literals):,} labels")
    return RulePhrase(prefix, rule.literals)


def build_sections(rules: Rules) -> list[GraphSection]:
    """Lay out the implications and the rules on sets. An empty section is omitted."""
    implications, set_rules = {}, {}
    for index, rule in enumerate(merge_cardinality_rules(rules.relations)):
        if isinstance(rule, Relation) and rule.kind == "implies":
            implications[index] = rule
        elif isinstance(rule, Relation) and describe_rule(rule).subjects:
            set_rules[index] = rule
    trees = sorted(_build_trees(implications, rules.term_names), key=lambda tree: -tree.height)
    used_classes = {
        name for tree in trees for node in tree.nodes for name in (node.css_class, node.edge_class)
    }
    tree_legend = [text for css_class, text in _LEGEND.items() if css_class in used_classes]

    # The user's rules come first, then the mined rules by descending support.
    ranked = sorted(set_rules.items(), key=lambda item: (item[1].mined, -item[1].support))
    boxes = [_build_box(index, rule, rules.term_names) for index, rule in ranked[:_MAX_BOXES]]
    box_legend = []
    if len(ranked) > _MAX_BOXES:
        box_legend.append(f"The {_MAX_BOXES} best supported of {len(ranked):,}.")
    if not all(rule.hard for _, rule in ranked[:_MAX_BOXES]):
        box_legend.append("A dashed box is a soft rule.")
    sections = [
        GraphSection("Implications", " ".join(tree_legend), trees),
        GraphSection("Sets of labels", " ".join(box_legend), boxes),
    ]
    return [section for section in sections if section.blocks]


def render_sections(sections: Sequence[GraphSection]) -> Picture:
    """Stack `sections` vertically in one picture."""
    sizes = [_pack_blocks(section.blocks) for section in sections]
    *offsets, total_height = accumulate((height + 44 for _, height in sizes), initial=0.0)
    widths = [width for width, _ in sizes]
    widths += [estimate_text_width(each.heading + each.legend) + 48 for each in sections]
    svg = TEMPLATES.get_template("graph.svg").render(
        sections=zip(sections, offsets, strict=True),
        width=ceil(max([200, *widths])) + 24,
        height=ceil(max(total_height, 30)) + 6,
    )
    return Picture(svg)


def _create_node(literal: Literal, term_names: Mapping[str, str], css_class: str) -> _GraphNode:
    name = literal.label if literal.positive else f"not {literal.label}"
    if term_name := term_names.get(literal.label):
        name += f" {term_name}"
    return _GraphNode(literal, to_printable(name), css_class)


def _build_trees(
    implications: Mapping[int, Relation], term_names: Mapping[str, str]
) -> list[_GraphBlock]:
    antecedents = _find_antecedents(list(implications.values()))
    non_roots = {literal for children in antecedents.values() for literal in children}
    visited: set[Literal] = set()
    # A cycle of soft rules may have no root, so the other heads are tried after the roots.
    trees = [
        _build_tree(head, antecedents, visited, term_names)
        for head in sorted(antecedents, key=lambda head: head in non_roots)
        if head not in visited
    ]
    tree_indices = defaultdict(set)
    for tree_index, tree in enumerate(trees):
        for node in tree.nodes:
            tree_indices[node.literal].add(tree_index)
    for rule_index, rule in implications.items():
        antecedent_trees, head_trees = (tree_indices[literal] for literal in rule.literals)
        for tree_index in (antecedent_trees & head_trees) or antecedent_trees:
            trees[tree_index].rule_indices.append(rule_index)
    return trees


def _find_antecedents(implications: Sequence[Relation]) -> _Antecedents:
    """Map each head to its antecedents. The first of some equivalent labels represents them all."""
    edges = sorted((rule.literals[0], rule.literals[1], rule.hard) for rule in implications)
    literals = sorted({literal for rule in implications for literal in rule.literals})
    graph: rustworkx.PyDiGraph = rustworkx.PyDiGraph()
    node_ids = {literal: graph.add_node(literal) for literal in literals}
    graph.add_edges_from_no_data(
        [(node_ids[antecedent], node_ids[head]) for antecedent, head, is_hard in edges if is_hard]
    )
    antecedents: _Antecedents = defaultdict(dict)
    representatives: dict[Literal, Literal] = {}
    for component in sorted(map(sorted, rustworkx.strongly_connected_components(graph))):
        representative, *others = (literals[node_id] for node_id in component)
        representatives |= dict.fromkeys([representative, *others], representative)
        for literal in others:
            antecedents[representative][literal] = "equivalent"
    for antecedent, head, is_hard in edges:
        child, parent = representatives[antecedent], representatives[head]
        if child != parent:
            antecedents[parent][child] = "hard" if is_hard else "soft"
    return dict(sorted(antecedents.items()))


def _build_tree(
    root: Literal, antecedents: _Antecedents, visited: set[Literal], term_names: Mapping[str, str]
) -> _GraphBlock:
    """Give each leaf one line, and center each parent beside its children. Updates `visited`."""
    nodes, stack, line_count = [], [_create_node(root, term_names, "root")], 0
    children_by_node: list[list[_GraphNode]] = []
    while stack:
        node = stack.pop()
        assert node.literal
        children = []
        if node.literal in visited:
            node.css_class = "repeated"
        else:
            visited.add(node.literal)
            for literal, edge_class in antecedents.get(node.literal, {}).items():
                child = _create_node(literal, term_names, "")
                child.x = node.x + node.width + _EDGE_LENGTH
                child.parent, child.edge_class = node, edge_class
                child.rule_kinds.add(child.edge_kind)
                node.rule_kinds.add(child.edge_kind)
                children.append(child)
        node.y = line_count * _LINE_HEIGHT
        if not children:
            line_count += 1
        nodes.append(node)
        children_by_node.append(children)
        stack += reversed(children)
    for node, children in zip(reversed(nodes), reversed(children_by_node), strict=True):
        if children:
            top, bottom = children[0].y, children[-1].y
            node.y = top if bottom - top > _MAX_CENTERED_HEIGHT else (top + bottom) / 2
    return _GraphBlock(nodes, max(node.x + node.width for node in nodes), line_count * _LINE_HEIGHT)


def _build_box(rule_index: int, rule: Relation, term_names: Mapping[str, str]) -> _GraphBlock:
    """Wrap the rule's labels in a box that is a quarter of the page wide, or as wide as a name."""
    phrase = describe_rule(rule)
    subject_class = "root" if phrase.verb else "member"
    nodes = [_create_node(literal, term_names, subject_class) for literal in phrase.subjects]
    if phrase.verb:
        nodes.append(_GraphNode(None, phrase.verb))
        nodes += [_create_node(literal, term_names, "member") for literal in phrase.objects]
    if (omitted_count := len(nodes) - _MAX_BOX_MEMBERS) > 0:
        nodes[_MAX_BOX_MEMBERS:] = [_GraphNode(None, f"and {omitted_count:,} more")]
    caption = to_printable(phrase.prefix, _MAX_NAME_LENGTH)
    support_text = f"support {rule.support:,}" if rule.mined else ""

    line_width = (_PAGE_WIDTH - 3 * _BLOCK_GAP) // 4 - 2 * _BOX_PADDING - 2
    content_width: float = max(line_width, estimate_text_width(f"{caption}   {support_text}"))
    x, y = 0.0, 26
    for node in nodes:
        if x and x + node.width > line_width:
            x, y = 0, y + _LINE_HEIGHT
        node.x, node.y = _BOX_PADDING + x, y
        node.rule_kinds.add("hard" if rule.hard else "soft")
        content_width = max(content_width, x + node.width)
        x += node.width + 5
    return _GraphBlock(
        nodes,
        width=content_width + 2 * _BOX_PADDING,
        height=y + _LINE_HEIGHT + 5,
        caption=caption,
        support_text=support_text,
        css_class="box" if rule.hard else "box soft",
        rule_indices=[rule_index],
    )


def _pack_blocks(blocks: Sequence[_GraphBlock]) -> tuple[float, float]:
    """Position `blocks` by skyline packing, top first and then left. Return the size used."""
    total_width = max(_PAGE_WIDTH, *(block.width for block in blocks)) + _BLOCK_GAP
    skyline = np.zeros(ceil(total_width / _SKYLINE_RESOLUTION))
    for block in blocks:
        span = ceil((block.width + _BLOCK_GAP) / _SKYLINE_RESOLUTION)
        starts = np.flatnonzero(np.diff(skyline, prepend=-1)[: len(skyline) - span + 1]).tolist()
        block.y, start = min((float(skyline[i : i + span].max()), i) for i in starts)
        block.x = start * _SKYLINE_RESOLUTION
        skyline[start : start + span] = block.y + block.height + _BLOCK_GAP
    return max(block.x + block.width for block in blocks), float(skyline.max()) - _BLOCK_GAP
