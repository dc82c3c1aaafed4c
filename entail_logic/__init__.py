"""Make multi-label predictions obey the logic among their labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from entail_logic.analysis.audit import audit as audit
    from entail_logic.analysis.check import check as check
    from entail_logic.analysis.determinacy import evaluate_credal as evaluate_credal
    from entail_logic.analysis.evaluate import evaluate as evaluate
    from entail_logic.analysis.evaluation import Evaluation as Evaluation
    from entail_logic.analysis.explain import explain as explain
    from entail_logic.analysis.report import report as report
    from entail_logic.analysis.rule_graph import rule_graph as rule_graph
    from entail_logic.circuit.circuit import Circuit as Circuit
    from entail_logic.circuit.intervals import Intervals as Intervals
    from entail_logic.compiler.api import compile as compile
    from entail_logic.credal.classifier import NaiveCredalClassifier as NaiveCredalClassifier
    from entail_logic.errors import EntailError as EntailError
    from entail_logic.errors import EntailWarning as EntailWarning
    from entail_logic.errors import LimitError as LimitError
    from entail_logic.io.correct_file import correct_file as correct_file
    from entail_logic.io.datasets import Dataset as Dataset
    from entail_logic.io.datasets import load_dataset as load_dataset
    from entail_logic.io.datasets import load_features as load_features
    from entail_logic.io.probabilities import load_probabilities as load_probabilities
    from entail_logic.io.rule_files import load_rules as load_rules
    from entail_logic.io.writing import write_table as write_table
    from entail_logic.learning.classifier import EntailClassifier as EntailClassifier
    from entail_logic.learning.corrector import Corrector as Corrector
    from entail_logic.learning.saved import load_model as load_model
    from entail_logic.learning.saved import save_model as save_model
    from entail_logic.mining.api import mine as mine
    from entail_logic.rules.constructors import at_least as at_least
    from entail_logic.rules.constructors import at_least_one as at_least_one
    from entail_logic.rules.constructors import at_most as at_most
    from entail_logic.rules.constructors import exactly_one as exactly_one
    from entail_logic.rules.constructors import exclusive as exclusive
    from entail_logic.rules.constructors import hierarchy as hierarchy
    from entail_logic.rules.constructors import hierarchy_from_paths as hierarchy_from_paths
    from entail_logic.rules.constructors import implies as implies
    from entail_logic.rules.constructors import never as never
    from entail_logic.rules.constructors import no as no
    from entail_logic.rules.reading import parse_rules as parse_rules
    from entail_logic.rules.ruleset import Rules as Rules

# Names load on first use, so that `--help` and unpickling a circuit import only what they need.
_HOMES = {
    "Circuit": "circuit.circuit",
    "Corrector": "learning.corrector",
    "Dataset": "io.datasets",
    "EntailClassifier": "learning.classifier",
    "EntailError": "errors",
    "EntailWarning": "errors",
    "Evaluation": "analysis.evaluation",
    "Intervals": "circuit.intervals",
    "LimitError": "errors",
    "NaiveCredalClassifier": "credal.classifier",
    "Rules": "rules.ruleset",
    "at_least": "rules.constructors",
    "at_least_one": "rules.constructors",
    "at_most": "rules.constructors",
    "audit": "analysis.audit",
    "check": "analysis.check",
    "compile": "compiler.api",
    "correct_file": "io.correct_file",
    "evaluate": "analysis.evaluate",
    "evaluate_credal": "analysis.determinacy",
    "exactly_one": "rules.constructors",
    "exclusive": "rules.constructors",
    "explain": "analysis.explain",
    "hierarchy": "rules.constructors",
    "hierarchy_from_paths": "rules.constructors",
    "implies": "rules.constructors",
    "load_dataset": "io.datasets",
    "load_features": "io.datasets",
    "load_model": "learning.saved",
    "load_probabilities": "io.probabilities",
    "load_rules": "io.rule_files",
    "mine": "mining.api",
    "never": "rules.constructors",
    "no": "rules.constructors",
    "parse_rules": "rules.reading",
    "report": "analysis.report",
    "rule_graph": "analysis.rule_graph",
    "save_model": "learning.saved",
    "write_table": "io.writing",
}

__all__ = list(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
