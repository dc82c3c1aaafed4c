"""An independent answer: a rule file run by stock ProbLog."""

import warnings

import entail_logic as el
from entail_logic.logic.relations import unescape_name


def compute_stock_marginals(text):
    """Compute each label's probability, or return None if the rules are inconsistent."""
    from problog import get_evaluatable
    from problog.errors import InconsistentEvidenceError
    from problog.program import PrologString

    try:
        with warnings.catch_warnings(action="ignore"):
            answers = get_evaluatable("sdd").create_from(PrologString(text)).evaluate()
    except InconsistentEvidenceError:
        return None
    return {unescape_name(term.args[0].functor[1:-1]): value for term, value in answers.items()}


def correct_example_row(rules):
    """Correct the row that the rules' file gives to stock ProbLog."""
    corrected = el.compile(rules, cache=False).correct(dict(rules.metadata.example_row))
    return {label: corrected[label] for label in rules.labels}
