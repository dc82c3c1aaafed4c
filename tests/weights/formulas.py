"""An independent oracle: the formulas of docs/fitting.md, a row and a label at a time."""

import math

from entail_logic.weights.model import Adjustment, RelatedScoreSum, ScoreTerm


def logit(p):
    return math.log(max(p, 1e-12) / max(1 - p, 1e-12))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_adjusted_logits(rules, row):
    """`row` maps each label to its score. Labels with no adjustment are left out."""
    adjustments, floor = rules.weights.adjustments, rules.weights.floor
    scores = {}
    for name, adjustment in adjustments.items():
        descendant_scores = [row[child] for child, parent in rules.entailments if parent == name]
        scores[name] = min(
            max(row.get(name) or max([adjustment.if_absent, *descendant_scores]), floor), 1 - floor
        )
    summaries = [
        sum(map(logit, scores.values())) / max(len(scores), 1),
        math.log(0.05 + sum(scores.values())),
        math.log(sum(math.exp(logit(p)) for p in scores.values()) or 1),
    ]
    logits = {}
    for name, adjustment in adjustments.items():
        total = adjustment.bias + sum(
            w * x for w, x in zip(adjustment.row_weights, summaries, strict=True)
        )
        total += sum(
            a * logit(scores[other]) + b * scores[other] for other, a, b in adjustment.terms
        )
        if adjustment.related:
            weight, base, coefficients = adjustment.related
            total += weight * math.log(base + sum(s * scores[other] for other, s in coefficients))
        logits[name] = min(max(total, logit(0)), logit(1))
    return logits


def mix_row(rules, logits, marginals):
    """Compute the results of one row. Each argument and the result map labels to numbers."""
    mixture_weight, pairs = rules.weights.mixture_weight, rules.entailments
    q = {
        k: mixture_weight * marginals[k] + (1 - mixture_weight) * sigmoid(logits[k])
        for k in rules.labels
    }

    def propagate_min_downward(q):
        return {k: min([q[k], *(q[b] for a, b in pairs if a == k)]) for k in q}

    maxima = {k: max([q[k], *(q[a] for a, b in pairs if b == k)]) for k in q}
    q = {k: (low + maxima[k]) / 2 for k, low in propagate_min_downward(q).items()}
    hard = [part for rule in rules.relations if rule.hard for part in rule.parts]
    families = [rule for rule in hard if len({each.positive for each in rule.literals}) == 2]
    sets = [rule.labels for rule in hard if rule.kind != "implies" and rule not in families]
    q = propagate_min_downward(
        {k: q[k] / max([1, *(sum(map(q.get, s)) for s in sets if k in s)]) for k in q}
    )
    for rule in families * len(families):
        (parent,) = (k for k in rule.labels if all((c, k) in pairs for c in {*rule.labels} - {k}))
        q[parent] = min(q[parent], sum(q[child] for child in rule.labels if child != parent))
    return q


def add_random_adjustments(rules, rng):
    """Adjust most labels, and mix evenly."""
    names = [name for name in rules.labels if rng.random() < 0.9]

    def draw_names():
        return [name for name in names if rng.random() < 0.4]

    def draw_number(scale=0.3):
        return round(float(rng.normal(0, scale)), 4)

    adjustments = {
        name: Adjustment(
            draw_number(),
            0.02,
            (draw_number(0.05), draw_number(), draw_number(0.05)),
            (
                ScoreTerm(name, 0.8 + draw_number(0.1)),
                *(ScoreTerm(n, draw_number(0.05), draw_number()) for n in draw_names()),
            ),
            RelatedScoreSum(draw_number(), 0.05, tuple((n, 0.5) for n in draw_names()))
            if draw_number() > 0
            else None,
        )
        for name in names
    }
    return rules._replace_weights(adjustments=adjustments, mixture_weight=0.5, floor=0.005)
