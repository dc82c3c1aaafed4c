from pathlib import Path

import pytest

import entail_logic as el

ROOT = Path(__file__).parents[2]
RULES, TAGS = ROOT / "rules/photos.pl", ROOT / "examples/data/tags.csv"


@pytest.mark.parametrize(
    "command", [("check", RULES, "--data"), ("audit", "--rules", RULES), ("mine", "--rules", RULES)]
)
def test_labels_in_another_case_than_the_rules_give_the_same_result(cli, tmp_path, command):
    upper_case = tmp_path / TAGS.name
    upper_case.write_text(TAGS.read_text().upper().replace("ID,", "id,"))
    result = cli(*command, upper_case)
    assert (result.code, result.out) == (0, cli(*command, TAGS).out)


def test_a_label_is_renamed_only_where_there_is_no_ambiguity(tmp_path):
    (tmp_path / "tags.csv").write_text("SEA,Sky,sky,RIVER,Sun,SUN\n1,0,1,0,1,0\n0,1,0,1,0,1\n")
    data = el.load_dataset(tmp_path / "tags.csv").label_matrix
    assert data.match_spelling({"sea", "sky"}).names[:3] == ("sea", "Sky", "sky")
    for names in (["river", "River"], ["sun"]):
        with pytest.raises(el.EntailError, match=names[0]):
            data.match_spelling(names)


def test_python_takes_the_spelling_of_the_rules_too(tmp_path):
    (tmp_path / "tags.csv").write_text("SEA,Water\n1,1\n0,1\n")
    data = el.load_dataset(tmp_path / "tags.csv", rules=el.implies("sea", "water"))
    assert data.labels == ("sea", "water")


def test_every_command_keeps_apart_the_spellings_that_its_rules_name(cli, tmp_path):
    tags, rules, model = (tmp_path / name for name in ("tags.csv", "rules.pl", "tags.model"))
    rows = (f"{n},{n % 3}.5,{'us' if n % 3 else 'US'}\n" for n in range(60))
    tags.write_text(f"id,size,tags\n{''.join(rows)}")
    rules.write_text('exclusive(["US", "us"]).\n')
    for command in (
        ("check", rules, "--data", tags),
        ("audit", tags, "--rules", rules),
        ("fit", tags, "--rules", rules, "--estimator", "logistic", "-o", model),
        ("refit", model, tags, "-o", tmp_path / "again.model"),
    ):
        result = cli(*command)
        assert (result.code, "spelling" in result.err) == (0, False), result.err
