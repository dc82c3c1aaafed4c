"""A linear variable order for stock ProbLog, in which the labels of each rule are close."""

from entail_logic.compiler.problem import build_problem, split_groups
from entail_logic.compiler.vtree import Vtree, build_min_fill_tree
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Leak, Relation

# Below this range any variable order suits stock ProbLog, and above it none does.
_MIN_ORDERED_RULES, _MAX_ORDERED_RULES = 12, 3_000
_MAX_ORDERED_LABEL_OCCURRENCES = 20_000


def compute_variable_order(logic: Logic) -> list[str | Relation | Leak]:
    """The labels in vtree order, with each soft rule and leak after the last of its labels.

    The order is for stock ProbLog's compiler. It is empty where it would make no difference.
    """
    rules = tuple(rule for rule in logic.relations if rule.labels and not rule.over_all_labels)
    if not _MIN_ORDERED_RULES <= len(rules) <= _MAX_ORDERED_RULES:
        return []
    if sum(len(rule.labels) for rule in rules) > _MAX_ORDERED_LABEL_OCCURRENCES:
        return []
    local_logic = Logic(rules)
    problem = build_problem(local_logic)
    variables: list[int] = []
    for group in split_groups(problem):
        vtree, tree = Vtree(), build_min_fill_tree(group.neighbours)
        variables += vtree.list_variables(vtree.add_elimination_tree(tree, problem)[tree.order[-1]])
    labels = [local_logic.labels[each - 1] for each in variables if each <= problem.label_count]
    positions = {label: position for position, label in enumerate(labels)}

    def get_last_position(item: str | Relation | Leak) -> int:
        item_labels = [item] if isinstance(item, str) else item.labels
        return max(positions.get(label, 0) for label in item_labels)

    soft_rules = (rule for rule in rules if not rule.hard)
    return sorted([*labels, *soft_rules, *logic.active_leaks], key=get_last_position)
