"""Mining into a rule file, which its user may have edited."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from entail_logic.data.containers import is_partitioned
from entail_logic.data.labels import to_label_matrix
from entail_logic.fit.mine import mine as mine_labels
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.rules.updates import RuleChanges, RuleFileUpdate
from entail_logic.utils.errors import ParameterError
from entail_logic.utils.files import FilePath

# The options that only a fit on scores uses, with their defaults.
_FIT_OPTION_DEFAULTS = {
    "mine": True,
    "metric": None,
    "precision": None,
    "check_scores": True,
    "Y_train": None,
}


def mine_into(
    path: FilePath,
    Y: Any,
    P: Any = None,
    *,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    mine: bool = True,
    **options: Any,
) -> RuleChanges:
    """Mine labels into a rule file, as `entail-logic mine -o` does.

    If the file exists, its user's lines and comments stay, and the rules that they deleted are not
    added again. A new fit keeps the file's decision target, unless `metric` or `precision` is
    given.

    Parameters
    ----------
    path : path
        The rule file to write or update.
    Y : array or table of shape (rows, labels), or a set of tags for each row
        The labels: 1, 0, or NaN for unknown.
    P : array, table or sparse scores of shape (rows, labels), optional
        Held-out scores to fit the weights on, or a dict of several models' scores by name.
    rules : Rules, path, or list of them, optional
        Your own rules from elsewhere. They are copied into the file.
    mine : bool, default True
        If false, the rules stay as they are, and only the weights are fitted again.
    **options
        The parameters of `mine` or, with `P`, those of `Corrector` and its `Y_train`.

    Returns
    -------
    RuleChanges
        The added, removed and changed rules. Its `rules` attribute is the file's new content.

    Raises
    ------
    EntailError
        If the existing file has an error, or an option needs `P`. The file is then unchanged.

    Examples
    --------
    >>> tags = [{"cat", "pet"}, {"cat", "pet"}, {"pet"}, {"car"}, {"car"}]
    >>> mine_into("pets.pl", tags, method="paper").rules.entailments
    [('cat', 'pet')]
    """
    sources: Any = rules
    if not isinstance(rules, list | tuple):
        sources = [] if rules is None else [rules]
    update = RuleFileUpdate(path)
    user_rules = update.get_user_rules(sources) if mine else update.load_rules(sources)
    if update.labels and not is_partitioned(Y):
        Y = to_label_matrix(Y).match_spelling(update.labels)
    changes = update.save(learn_rules(Y, P, rules=user_rules, mine=mine, **options))
    return changes if P is None else replace(changes, lost_fit=False)


def learn_rules(
    Y: Any,
    P: Any,
    *,
    rules: RuleSource | Iterable[RuleSource] | None,
    method: str = "calibrated",
    **options: Any,
) -> Rules:
    """Mine the labels `Y` and, if there are scores `P`, fit the weights."""
    validate_mining_options(P is not None, method=method, **options)
    if P is None:
        options = {key: value for key, value in options.items() if key not in _FIT_OPTION_DEFAULTS}
        return mine_labels(Y, rules=to_rules(rules), method=method, **options)
    from entail_logic.estimators.corrector import Corrector  # imports scikit-learn

    Y_train = options.pop("Y_train", None)
    return Corrector(to_rules(rules), **options).fit(P, Y, Y_train).rules_


def validate_mining_options(has_scores: bool, method: str = "calibrated", **options: Any) -> None:
    """Refuse the options of `learn_rules` that conflict with having scores, or with having none."""
    if has_scores:
        if method != "calibrated":
            raise ParameterError(f'method="{method}" fits no weights, so it takes no P=.')
        return
    for name, default in _FIT_OPTION_DEFAULTS.items():
        value = options.get(name, default)
        if default is None and value is not None:
            raise ParameterError(f"{name}= applies to a fit, so it needs scores: pass P=.")
        if default is True and not value:
            raise ParameterError(f"{name}=False applies to a fit, so it needs scores: pass P=.")
