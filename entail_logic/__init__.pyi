"""The public names. This list serves type checkers and the lazy loader alike."""

from .analysis.audit import audit as audit
from .analysis.check import check as check
from .analysis.determinacy import evaluate_credal as evaluate_credal
from .analysis.evaluate import evaluate as evaluate
from .analysis.evaluation import Evaluation as Evaluation
from .analysis.explain import explain as explain
from .analysis.report import report as report
from .analysis.rule_graph import rule_graph as rule_graph
from .circuit.circuit import Circuit as Circuit
from .circuit.compiling import compile as compile
from .circuit.reconcile import Reconciler as Reconciler
from .circuit.reconcile import reconcile as reconcile
from .errors import EntailError as EntailError
from .errors import EntailWarning as EntailWarning
from .errors import LimitError as LimitError
from .imprecise.credal.classifier import NaiveCredalClassifier as NaiveCredalClassifier
from .imprecise.intervals.bounds import Intervals as Intervals
from .io.datasets.loading import Dataset as Dataset
from .io.datasets.loading import load_dataset as load_dataset
from .io.datasets.loading import load_features as load_features
from .io.jobs.files import correct_file as correct_file
from .io.jobs.intervals import correct_interval_files as correct_interval_files
from .io.models.saved import load_model as load_model
from .io.models.saved import save_model as save_model
from .io.scores.loading import load_probabilities as load_probabilities
from .io.tables.writing import write_table as write_table
from .learning.classifier import EntailClassifier as EntailClassifier
from .learning.corrector import Corrector as Corrector
from .learning.updating import mine_into as mine_into
from .limits import Limits as Limits
from .mining.api import mine as mine
from .rules.constructors import at_least as at_least
from .rules.constructors import at_least_one as at_least_one
from .rules.constructors import at_most as at_most
from .rules.constructors import exactly_one as exactly_one
from .rules.constructors import exclusive as exclusive
from .rules.constructors import hierarchy as hierarchy
from .rules.constructors import hierarchy_from_paths as hierarchy_from_paths
from .rules.constructors import implies as implies
from .rules.constructors import never as never
from .rules.constructors import no as no
from .rules.loading import load_rules as load_rules
from .rules.reading import parse_rules as parse_rules
from .rules.ruleset import Rules as Rules

__version__: str
