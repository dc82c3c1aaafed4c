"""Mining into a file that has been edited."""

import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import entail_logic as el
from entail_logic.logic.relations import Evidence
from entail_logic.mining.graph import create_leaks
from entail_logic.mining.merging import merge_rules
from entail_logic.rules.problog.metadata import RECORD_FUNCTORS
from entail_logic.rules.updates import RuleFileUpdate
from entail_logic.weights.model import Calibration
from tests.stock import compute_stock_marginals, correct_example_row

FIXTURES = Path(__file__).parents[1] / "fixtures"
AB, BC, DE = 'implies("a", "b")', 'implies("b", "c")', 'exclusive(["d", "e"])'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rules.pl"


def mine_texts(path, *mined_rules, support=5, labels="abcdef", sources=(), **weights):
    parsed = el.parse_rules("".join(f"{rule}.\n" for rule in mined_rules)).relations
    relations = tuple(replace(rule, source=None, evidence=Evidence(support)) for rule in parsed)
    mined = el.Rules._from_relations(
        relations, tuple(labels), create_leaks(relations)
    )._replace_metadata(notes=(f"Run {support}.",))
    update = RuleFileUpdate(path)
    merged = merge_rules(mined._replace_weights(**weights), update.get_user_rules(sources)).rules
    changes = update.save(merged)
    saved = el.load_rules(path)
    assert sorted(map(str, saved.relations)) == sorted(map(str, merged.relations))
    assert (saved.labels, set(saved.leaks)) == (merged.labels, set(merged.leaks))
    assert (saved.weights.calibration, saved.weights.floor) == (
        merged.weights.calibration,
        merged.weights.floor,
    )
    return changes


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def remove_record(text):
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if line.partition("(")[0] not in RECORD_FUNCTORS)


def load_rule_texts(path):
    return set(map(str, el.load_rules(path).relations))


def test_changes_list_added_removed_and_changed_rules(path):
    assert str(mine_texts(path, AB, BC)) == ""
    changes = mine_texts(path, BC, DE, support=7)
    assert [*map(str, changes.came), *map(str, changes.went)] == [DE, AB]
    assert [(old.evidence.support, new.evidence.support) for old, new in changes.changed] == [
        (5, 7)
    ]
    assert "1 came, 1 went, 1 changed" in str(changes)


def test_user_lines_and_comments_keep_their_positions(path):
    mine_texts(path, AB, BC, DE)
    user_text = "% Above.\nk(f, c).  /* table */\nimplies(X, Y) :-\n    k(X, Y).  % Beside.\n"
    edit_file(path, BC, user_text + BC)
    edit_file(path, "rows have b", "rows have b, and I doubt it")
    edit_file(path, f"{DE}.", f"{DE}. % Sure.\n%")
    for _ in range(2):
        mine_texts(
            path, BC, DE, 'never(["a", "f"])', support=9, calibration={"a": Calibration(2, 1)}
        )
        text = path.read_text()
        assert user_text + BC in text
        assert "I doubt it" in text
        assert "% Sure." in text
        assert ("Run 5." in text, text.count("% Run 9.")) == (False, 1)
    with pytest.raises(el.EntailError, match="edited by hand"):
        el.Rules().save(path)


@pytest.mark.parametrize("with_record", [True, False])
@pytest.mark.parametrize("removal", ["", f"% {AB}."])
def test_a_rejected_rule_stays_out(removal, with_record, path):
    mine_texts(path, AB, BC)
    edit_file(path, f"{AB}.", removal)
    if not with_record:
        path.write_text(remove_record(path.read_text()))
    for mined_rules in [(AB, BC), (BC,), (AB, BC)]:
        assert list(map(str, mine_texts(path, *mined_rules).rejected)) == [AB]
        assert load_rule_texts(path) == {BC}
    edit_file(path, BC, f"{AB}.\n{BC}")
    mine_texts(path, BC)
    assert load_rule_texts(path) == {AB, BC}


def test_a_rejected_set_does_not_return_reordered_or_enlarged(path):
    mine_texts(path, DE)
    edit_file(path, f"{DE}.", "")
    mine_texts(path, 'exclusive(["e", "d"])', 'exclusive(["d", "e", "f"])', 'exclusive(["d", "f"])')
    assert load_rule_texts(path) == {'exclusive(["d", "f"])'}


def test_heading_of_an_emptied_section_is_removed(path):
    mine_texts(path, AB)
    edit_file(path, "% The labels", "% Mine.\n% The labels")
    assert "% Leaks" in path.read_text()
    mine_texts(path)
    assert "% Leaks" not in path.read_text()
    assert "\n\n\n" not in path.read_text()


def test_a_softened_rule_and_a_deleted_leak_stay_so(path):
    mine_texts(path, AB, BC)
    edit_file(path, AB, f"0.8::{AB}")
    edit_file(path, '0.5::leak("c", ["b"]).', "")
    for _ in range(2):
        mine_texts(path, AB, BC)
        assert load_rule_texts(path) == {f"0.8::{AB}", BC}
        assert not el.load_rules(path).active_leaks


def test_labels_take_the_new_order_and_keep_their_edits(path):
    mine_texts(path, AB)
    edit_file(path, '0.5::label("b").', '0.25::label("b").  % My example.')
    mine_texts(path, AB, labels="gbac")
    assert el.load_rules(path).metadata.example_row["b"] == 0.25
    assert "% My example." in path.read_text()


def test_hand_written_file_gets_labels_and_prelude(path):
    path.write_text("never([a, f]). % Mine.")
    mine_texts(path, AB)
    assert "never([a, f]). % Mine.\n" in path.read_text()
    assert "evidence(inconsistent, false)." in path.read_text()


def test_statements_that_share_a_line_survive(path):
    mine_texts(path, AB)
    edit_file(path, "% a: 5 of 5 rows have b", "never([a, f]). never([e, f]).")
    mine_texts(path, AB, BC)
    assert len(load_rule_texts(path)) == 4


def test_an_edited_calibration_of_a_leak_is_kept(path):
    name = 'leak("b", ["a"])'
    mine_texts(path, AB, calibration={name: Calibration(2, 0)})
    edit_file(path, "2.0, 0.0", "3.0, 0.0")
    RuleFileUpdate(path).save(
        merge_rules(el.load_rules(path), RuleFileUpdate(path).get_user_rules()).rules
    )
    assert el.load_rules(path).weights.calibration == {name: (3, 0)}


def test_a_fit_is_replaced_whole_even_without_its_record(path):
    mine_texts(path, AB, calibration={"a": Calibration(2, 0)}, thresholds={"a": 0.3})
    path.write_text(remove_record(path.read_text()))
    mine_texts(path, AB, calibration={"a": Calibration(3, 0)})
    assert not el.load_rules(path).weights.thresholds


def test_rules_from_another_file_follow_that_file(path, tmp_path):
    domain = tmp_path / "domain.pl"
    domain.write_text("0.9::never([a, f]). k(e, c). implies(X, Y) :- k(X, Y).")
    mine_texts(path, AB, sources=[domain])
    mine_texts(path, AB)
    assert len(el.load_rules(path).relations) == len(el.load_rules(path, domain).relations) == 3
    domain.write_text("0.5::never([a, f]).")
    mine_texts(path, AB, sources=[domain])
    assert load_rule_texts(path) == {AB, '0.5::never(["a", "f"])'}


def test_copies_are_replaced_by_their_origin_and_not_by_a_file_of_the_same_name(path, tmp_path):
    legal, botany = tmp_path / "legal" / "rules.pl", tmp_path / "botany" / "rules.pl"
    for file, text in (legal, '0.9::never(["a", "f"]).'), (botany, 'never(["b", "f"]).'):
        file.parent.mkdir()
        file.write_text(text)
    mine_texts(path, AB, sources=[legal])
    assert len(el.load_rules(path, botany).relations) == 3
    mine_texts(path, AB, sources=[botany])
    assert len(load_rule_texts(path)) == 3
    moved = legal.rename(tmp_path / "moved.pl")
    assert len(el.load_rules(path, moved).relations) == 3
    assert len(el.load_rules(path, botany).relations) == 3


def test_moved_origin_is_recognized_by_name_and_rules(path, tmp_path):
    (domain := tmp_path / "domain.pl").write_text(
        "0.9::never([a, f]). never([b, f]). never([c, f])."
    )
    mine_texts(path, AB, sources=[domain])
    (tmp_path / "elsewhere").mkdir()
    domain = domain.rename(tmp_path / "elsewhere" / "domain.pl")
    domain.write_text("0.5::never([a, f]). never([b, f]).")
    mine_texts(path, AB, sources=[domain])
    assert load_rule_texts(path) == {AB, '0.5::never(["a", "f"])', 'never(["b", "f"])'}


def test_an_edit_saved_while_mining_is_kept(path):
    mine_texts(path, AB, BC)
    update = RuleFileUpdate(path)
    edit_file(path, f"{AB}.", "")
    edited = path.read_text()
    with pytest.raises(el.EntailError, match="changed while"):
        update.save(el.never(["a"]))
    assert path.read_text() == edited
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("strength", "deleted_prefix"), [("0.35", "nothing"), ("0.3", "mined_rule")]
)
def test_changing_a_strength_or_deleting_its_record_line_pins_it(strength, deleted_prefix, path):
    mine_texts(path, f"0.3::{AB}")
    edit_file(path, f"0.3::{AB}", f"{strength}::{AB}")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith(deleted_prefix)))
    for mined_rules in [f"0.6::{AB}"], [], [f"0.7::{AB}"]:
        mine_texts(path, *mined_rules, support=9)
        assert load_rule_texts(path) == {f"{strength}::{AB}"}


@pytest.mark.parametrize(
    "line",
    [
        f"0.3::{AB}.  % the child",
        '0.3::implies("a",  % the child\n    "b").  % a: 5 of 5 rows have b',
        '0.3::implies("a", /* the child */ "b").  % a: 5 of 5 rows have b',
    ],
)
def test_user_comment_on_a_mined_rule_is_kept_and_does_not_pin_it(line, path):
    mine_texts(path, f"0.3::{AB}")
    edit_file(path, next(x for x in path.read_text().split("\n") if AB in x), line)
    for strength in 0.6, 0.7:
        mine_texts(path, f"{strength}::{AB}", support=9)
        assert load_rule_texts(path) == {f"{strength}::{AB}"}
        assert path.read_text().count("the child") == path.read_text().count("rows have b") == 1


def test_mined_and_user_rules_of_one_identity_keep_their_owners(path):
    path.write_text(f"0.9::{AB}.  % Mine.\n")
    for strength in 0.3, 0.9, 0.4:
        rule = replace(el.implies("a", "b").relations[0], strength=strength, evidence=Evidence(5))
        update = RuleFileUpdate(path)
        user_rules = update.get_user_rules().relations
        update.save(el.Rules._from_relations([rule, *user_rules], ("a", "b")))
        actual = sorted((rule.mined, rule.strength) for rule in el.load_rules(path).relations)
        assert actual == [(False, 0.9), (True, strength)]


@pytest.mark.parametrize("name", ["fitted.pl", "photos_format_2.pl"])
def test_old_format_keeps_its_edits_and_becomes_the_current_format(name, path):
    path.write_text((FIXTURES / name).read_text())
    rules = el.load_rules(path)
    texts = [str(rule) for rule in rules.relations]
    deleted, pinned = texts[0], next(text for text in texts if "::" in text)
    edit_file(path, f"{deleted}.", "% Mine.\n%")
    edit_file(path, next(x for x in path.read_text().split("\n") if pinned in x), f"{pinned}.")
    hard_rules = [text for text in texts if "::" not in text]
    for _ in range(2):
        mine_texts(path, *hard_rules, labels=rules.labels)
        assert load_rule_texts(path) == {*hard_rules, pinned} - {deleted}
    text = path.read_text()
    assert "% Mine." in text
    assert (
        text.count("% Prelude") == text.count("% Rules, one") == text.count("file_format(3)") == 1
    )
    assert "calibration(" not in text and "%~" not in text and "\n\n\n" not in text
    assert compute_stock_marginals(text) == pytest.approx(correct_example_row(el.load_rules(path)))


@pytest.mark.parametrize(
    ("pair", "rewrite"),
    [((0, 1), ""), ((0, 3), ""), ((1, 2), "mine"), ((0, 3), "mine"), ((0, 2), "save")],
)
def test_git_merges_two_peoples_deletions(pair, rewrite, path, tmp_path):
    if not shutil.which("git"):
        pytest.skip("git is not installed")

    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(
            ["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True
        )

    mined_rules = [f'never(["a", "{other}"])' for other in "bcde"]
    mine_texts(path, *mined_rules)
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Mine")
    run_git("tag", "start")
    for person in pair:
        run_git("checkout", "-b", f"person{person}", "start")
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if mined_rules[person] not in line))
        if rewrite == "mine":
            mine_texts(path, *mined_rules)
        elif rewrite == "save":
            el.load_rules(path).save(path, overwrite=True)
        run_git("commit", "-am", "Delete a rule")
    run_git("merge", "--no-edit", f"person{pair[0]}")
    remaining = set(mined_rules) - {mined_rules[person] for person in pair}
    assert load_rule_texts(path) == remaining
    mine_texts(path, *mined_rules)
    assert load_rule_texts(path) == remaining


def test_cardinality_weights_are_one_line_that_can_be_rejected(path):
    steps = ["0.5::at_least(1, S) :- all_labels(S)", "0.75::at_most(2, S) :- all_labels(S)"]
    line = "labels_per_row(0, [0.5, 1.0, 1.0, 0.25])."
    mine_texts(path, AB, *steps)
    edit_file(path, line, line)
    edit_file(path, AB, f"% Mine.\n{AB}")
    assert len(mine_texts(path, AB, steps[0]).changed) == 1
    assert path.read_text().count("\nlabels_per_row") == 1
    edit_file(path, "labels_per_row(0, [0.5, 1.0]).", "")
    mine_texts(path, AB, steps[0])
    assert load_rule_texts(path) == {AB}


def test_the_users_rules_win_a_conflict(path):
    path.write_text("implies(d, e). at_least_one([a]). never([c]).")
    mine_texts(path, AB, BC, DE, 'implies("f", "e")')
    assert {AB, 'implies("f", "e")'} == load_rule_texts(path) & {AB, BC, DE, 'implies("f", "e")'}


def test_unreadable_file_is_not_modified(path):
    path.write_text("id,a\n1,0\n")
    with pytest.raises(el.EntailError, match="unchanged"):
        RuleFileUpdate(path)
    assert path.read_text() == "id,a\n1,0\n"


@pytest.mark.parametrize("seed", range(15))
def test_random_rounds_of_editing_and_mining(seed, path):
    rng = random.Random(seed)
    pool = [AB, BC, DE, 'implies("f", "c")', 'never(["a", "d", "f"])']
    rejected, comments = set(), []
    for iteration in range(5):
        labels = rng.sample("abcdef", 6) + ["g"] * rng.randint(0, 1)
        weights = {
            name: Calibration(iteration, 1) for name in rng.sample(labels, rng.randint(0, 2))
        }
        mined_rules = rng.sample(pool, rng.randint(0, 5))
        mine_texts(path, *mined_rules, support=iteration, labels=labels, calibration=weights)
        assert load_rule_texts(path) == set(mined_rules) - rejected
        assert all(comment in path.read_text() for comment in comments)
        lines = remove_record(path.read_text()).split("\n")
        target_line = rng.choice([line for line in lines if "::label" in line or " rows " in line])
        comments.append(f"% Remark {iteration}.")
        edit_file(
            path,
            target_line,
            rng.choice([f"{target_line} {comments[-1]}", f"{comments[-1]}\n{target_line}"]),
        )
        for rule in sorted(load_rule_texts(path)):
            if rng.random() < 0.2:
                rejected.add(rule)
                edit_file(path, f"{rule}.", rng.choice(["", f"% {rule}."]))
