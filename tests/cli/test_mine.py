from pathlib import Path

import pandas as pd
import pytest

import entail_logic as el

SAMPLES = Path(__file__).parents[2] / "examples" / "data"
TAGS, SCORES = SAMPLES / "tags.csv", SAMPLES / "scores.csv"
RIVER = 'implies("river", "water").'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rules.pl"


def read_table(path):
    return pd.read_csv(path, index_col=0)


def test_labels_alone_give_the_librarys_file_and_say_it_is_neutral(cli, path):
    result = cli("mine", TAGS, "-o", path)
    assert (result.code, result.out) == (0, "")
    assert "neutral" in result.err
    assert path.read_text() == el.mine(read_table(TAGS)).text() == cli("mine", TAGS).out


def test_the_papers_method_and_its_limits(cli, path):
    options = ["--method", "paper", "--kinds", "implies", "--min-support", 60]
    assert cli("mine", TAGS, "-o", path, *options).code == 0
    Y = read_table(TAGS)
    assert set(el.load_rules(path).entailments) == {
        (a, h) for a in Y for h in Y if a != h and Y[a].sum() >= 60 and (Y[a] <= Y[h]).all()
    }
    assert not el.load_rules(path).exclusions


def test_a_fitted_file_corrects_as_the_corrector_does(cli, path):
    result = cli("mine", TAGS, "--probabilities", SCORES, "-o", path)
    assert "neutral" not in result.err
    P = read_table(SCORES)
    expected = el.Corrector().fit(P, read_table(TAGS)).transform(P)
    pd.testing.assert_frame_equal(el.compile(el.load_rules(path)).correct(P), expected)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--method", "paper"],
        ["--probabilities", SCORES],
        ["--probabilities", SCORES, "--no-mine"],
    ],
)
def test_edits_survive_mining_again(cli, path, options):
    cli("mine", TAGS, "-o", path, *options[:2])
    user_rule = '0.7::implies("beach", "person").  % from the style guide'
    assert RIVER in path.read_text()
    path.write_text(path.read_text().replace(RIVER, f"{user_rule}\n% {RIVER}"))
    for _ in range(2):
        result = cli("mine", TAGS, "-o", path, *options)
        assert result.code == 0, result.err
        assert "Warning" not in result.err
        assert path.read_text().count(user_rule) == 1
        assert ("river", "water") not in el.load_rules(path).entailments


def test_python_mines_again_as_the_command_does(cli, path, tmp_path):
    cli("mine", TAGS, "-o", path)
    path.write_text(path.read_text().replace(RIVER, "% Not all rivers.\n%"))
    (copy := tmp_path / "copy.pl").write_text(path.read_text())
    cli("mine", TAGS, "-o", path, "--probabilities", SCORES, "--metric", "exact", "--threads", 1)
    changes = el.mine_into(
        copy, read_table(TAGS).rename(columns=str.upper), read_table(SCORES), metric="exact"
    )
    assert copy.read_text() == path.read_text()
    assert [f"{rule}." for rule in changes.rejected] == [RIVER]


def test_rows_without_scores_are_mined_too(cli, path, tmp_path):
    P, Y = read_table(SCORES), read_table(TAGS)
    P[:200].to_csv(fewer := tmp_path / "fewer.csv")
    Y.iloc[300, Y.columns.get_indexer(["river", "water"])] = 1, 0
    Y.to_csv(tags := tmp_path / "tags.csv")
    assert cli("mine", tags, "--probabilities", fewer, "-o", path, "--seconds", 60).code == 0
    rules = el.load_rules(path)
    assert ("river", "water") not in rules.entailments
    assert rules.logic == el.Corrector().fit(P[:200], Y[:200], Y[200:]).rules_.logic


def test_user_rules_take_precedence(cli, path, tmp_path):
    (user_rule := tmp_path / "user.pl").write_text('implies("sunset", "night").\n')
    assert cli("mine", TAGS, "--rules", user_rule, "--method", "paper", "-o", path).code == 0
    rules = el.load_rules(path)
    assert ("sunset", "night") in rules.entailments
    assert not any({"sunset", "night"} <= members for members in rules.exclusions)


def test_a_file_that_holds_no_rules_is_not_overwritten(cli, tmp_path):
    (copy := tmp_path / "tags.csv").write_bytes(TAGS.read_bytes())
    assert cli("mine", copy, "-o", copy).code == 1
    assert copy.read_bytes() == TAGS.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ["--no-mine"],
        ["--metric", "exact"],
        ["--method", "paper", "--probabilities", SCORES],
        ["--precision", 0.9],
        ["--no-check-scores"],
        ["--min-support", 0],
    ],
)
def test_conflicting_arguments_exit_with_2(cli, path, options):
    assert cli("mine", TAGS, "-o", path, *options).code == 2
    assert not path.exists()


def test_a_timeout_leaves_the_file_unchanged(cli, path, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTAIL_LOGIC_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setattr("entail_logic.utils.worker._idle_workers", [])  # a started one may be fast
    path.write_text(before := 'implies("sea", "water").\n')
    result = cli("mine", TAGS, "-o", path, "--seconds", 0.001)
    assert (result.code, path.read_text()) == (1, before)
    assert "--seconds" in result.err


@pytest.mark.parametrize(
    ("option", "expected"),
    [(["--precision", 0.95], ("f1", 0.95)), (["--metric", "macro_f1"], ("macro_f1", None))],
)
def test_a_refit_keeps_the_decision_target_unless_another_is_given(cli, path, option, expected):
    mine = ["mine", TAGS, "--probabilities", SCORES, "-o", path]
    for options in (option, ["--no-mine"], []):
        assert cli(*mine, *options).code == 0
        assert el.load_rules(path).weights.decision_target == expected
    assert cli(*mine, "--no-mine", "--metric", "f1").code == 0
    assert el.load_rules(path).weights.decision_target == ("f1", None)


def test_library_errors_name_flags(cli, path):
    message = "--no-mine applies to a fit, so it needs scores: pass --probabilities."
    assert message in cli("mine", TAGS, "-o", path, "--no-mine").err
