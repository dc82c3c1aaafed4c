"""The constants of the fit. docs/fitting.md states the objective that they belong to.

docs/accuracy.md names the data on which they were tuned.
"""

# Priors are Student's t distributions, whose heavy tails let strong evidence override them.
PRIOR_DEGREES_OF_FREEDOM = 4

# Prior scales of the adjustments. SHARED applies to the mean of a coefficient over the labels, and
# LABEL to one label's deviation from that mean, so rare labels are shrunk towards frequent ones.
SHARED_SLOPE_PRIOR_SCALE = 0.5
LABEL_SLOPE_PRIOR_SCALE = 0.1
SHARED_BIAS_PRIOR_SCALE = 1.0
LABEL_BIAS_PRIOR_SCALE = 0.5
SHARED_FEATURE_PRIOR_SCALE = 0.5  # in logits per standard deviation of the feature
LABEL_FEATURE_PRIOR_SCALE = 0.1
SCORE_TERM_PRIOR_SCALE = 0.5  # terms in another label's score or logit have no shared mean
LOGIT_TERM_PRIOR_SCALE = 0.075

# Features of the adjustments.
SMALL_TERM_COUNT = 8  # other labels per adjustment; more gain little on a trained model
LARGE_TERM_COUNT = 64  # for scores that are informative about other labels, as in zero-shot models
MAX_HESSIAN_CELLS = 20_000_000  # labels times features squared; binds above about 1,100 labels
PRIOR_SCALE_FACTORS = (4, 8, 16)  # tried in order with LARGE_TERM_COUNT
MIN_LARGE_MODEL_GAIN = 0.03  # relative log loss reduction that justifies 8 times as many terms
MIN_TERM_EFFECT = 0.01  # in logits per standard deviation; smaller terms are pruned
RELATED_LABEL_COUNT = 24  # labels in each `RelatedScoreSum`
RELATED_BASE_FRACTION = 0.15  # `RelatedScoreSum.base`, as a fraction of the label's mean score
MAX_FLOOR = 0.01  # upper bound of the score that replaces an exact 0
MAX_CONSTANT_DEVIATION = 0.1  # logits with a smaller standard deviation determine no slope
MAX_EXTRAPOLATED_SHIFT = 2.0  # in logits; a constant score that needs a larger one is ignored

# Prior scales of the circuit's parameters.
NEUTRAL_BIAS_PRIOR_SCALE = 5.0  # a bias may have to offset thousands of descendants
NEUTRAL_SLOPE_PRIOR_SCALE = 0.5
CIRCUIT_SLOPE_PRIOR_SCALE = 0.1  # around the neutral parameters
CIRCUIT_BIAS_PRIOR_SCALE = 0.3
LEAK_SLOPE_PRIOR_SCALE = 0.3  # around 0, because the labels' scores already determine a leak
RULE_PENALTY_PRIOR_SCALE = 0.5
CARDINALITY_PENALTY_PRIOR_SCALE = 3.0  # every row is evidence on the number of labels per row

# Bounds of the circuit's parameters. A penalty is -log(1 - strength).
MIN_LABEL_SLOPE = 0.01  # positive, so that a label's probability increases with its score
MIN_PENALTY = 1e-4  # a strength of 0.0001
MAX_PENALTY = 9.0  # a strength of 0.9999
MIN_MINED_STRENGTH = 0.05  # newly mined soft rules below this strength are dropped
SOFTENED_STRENGTH = 0.9999  # of a mined hard rule that the fit makes soft

# The weight of the label sets' joint likelihood beside the marginal likelihoods. The joint term
# alone would trade accurate marginals for correlations; `most_probable` needs a little of it.
JOINT_LIKELIHOOD_WEIGHT = 0.1

# Model selection.
MIXTURE_WEIGHTS = (0.25, 0.5, 0.75, 1.0)  # below 0.25, fitted soft rules would barely act
LOSS_ABSOLUTE_TOLERANCE = 2.0  # a smaller difference in summed log loss is not significant
LOSS_RELATIVE_TOLERANCE = 0.005
SELECTION_STANDARD_ERRORS = 0.5  # margin by which a larger feature set must win
F1_RELATIVE_TOLERANCE = 0.01  # the loss of F1 that mined "parent needs a child" rules may cause
SMALL_SAMPLE_ROWS = 100  # up to this size, fitted parameters must beat neutral ones out of sample

# L-BFGS-B. Tighter values change no benchmark result.
OPTIMIZER_TOLERANCE = 5e-5
MAX_ITERATIONS = 80

# Sample size. More rows cost time and do not improve the parameters.
MAX_ROWS = 50_000
MAX_CELLS = 4_000_000
MIN_ROWS = 500  # MAX_CELLS never reduces the sample below this
MAX_CELLS_FOR_ALL_FOLDS = 150_000  # above this, one fold selects the mixture weight
MAX_SPARSE_LABELS = 2_000  # in top-k lists, the other labels have too few scores to fit

# The circuit size up to which mined soft rules are added.
SOFT_RULE_BUDGET = 8_000
SOFT_RULE_BUDGET_PER_LABEL = 40

# Synthetic scores: a Dirichlet mixture of valid label sets, blended with the base rates.
SYNTHETIC_SETS_PER_ROW = 6
SYNTHETIC_CONCENTRATION = 0.35
SYNTHETIC_BLEND_RANGE = (
    0.02,
    0.5,
)  # weight of the base rates, from a confident model to a weak one
SYNTHETIC_ROW_RANGE = (400, 2_000)
SYNTHETIC_OPERATION_BUDGET = 2 * 10**7  # rows times circuit size
MIN_SYNTHETIC_POSITIVES = 30  # label sets that contain each label being calibrated
MIN_BASE_RATE = 1e-4  # for a label with no positive row
MAX_NEUTRAL_LOSS_INCREASE = 0.02  # relative; above it, neutral weights mix the scores back in
# After an edit, labels below this base rate are also calibrated at very small scores. For frequent
# labels that costs accuracy at high scores. The exponent lowers their scores to about 1e-7.
RARE_LABEL_RATE = 0.01
RARE_BLEND_EXPONENT = 2

# Soft rule candidates.
MAX_CARDINALITY_BOUNDS = 12  # each bound multiplies the circuit size
MAX_ANCHOR_LABELS = 48  # labels whose pairs are scored; each costs one circuit evaluation
MAX_ANTECEDENT_PAIRS = 16  # each costs two circuit evaluations
MIN_PAIR_GAIN = 0.5  # in log-likelihood: the expected gain of one parameter under the null
MIN_TRIPLE_GAIN = 10.0  # higher, because rules on pairs explain much of a triple's gain
MAX_TRIPLE_EXCEPTION_RATE = 0.1  # among the rows that have both antecedents
MINED_SOFT_RULE_LIMIT_RANGE = (24, 200)  # one rule per label, clipped to this range
