"""The command line shows a library parameter as the running command's flag."""

import pytest
from typer.main import get_command

from entail_logic.cli.app import app
from entail_logic.cli.flags import collect_flags, render_flags

FLAGS = collect_flags(get_command(app).commands["mine"].params) | {"where": "--where"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Name one with tags=.", "Name one with --tags."),
        ("Pass logits=True, or percent=True.", "Pass --logits, or --percent."),
        ("mine=False needs P=.", "--no-mine needs --probabilities."),
        ("(id_column= names another)", "(--id names another)"),
        ('Pass id_column="".', "Pass --id ''."),
        ("Pass separator=' ' exact_tags=True.", "Pass --separator ' ' --exact-tags."),
        ('Pass labels=["a", "b c"].', "Pass --labels 'a,b c'."),
        ("Pass labels=[...] or names=FILE.", "Pass --labels ... or --names FILE."),
        ("Got precision=1.5.", "Got --precision 1.5."),
        ("Pass unknown=-1.", "Pass --unknown -1."),
        ("where={'a': 'x', 'b': ['y', 'z']}", "--where a=x --where b=y,z"),
        ("Raise limits=.", "Raise --seconds or --memory-gb."),
        ('Pass first="parent".', "Pass --hierarchy first=parent."),
        (
            'Use load_hierarchy(path="code", separator=".").',
            "Use --hierarchy path=code --hierarchy separator=..",
        ),
        ("The row's id isn't in tags=.", "The row's id isn't in --tags."),
        ('"5" disk" needs tags=, as "a" does.', '"5" disk" needs --tags, as "a" does.'),
    ],
)
def test_parameters_become_flags(message, expected):
    assert render_flags(message, FLAGS) == expected


@pytest.mark.parametrize(
    "message",
    [
        'There is no label "tags=" or "use logits=True here".',
        "The tag 'a tags=1 b' is repeated.",
        "Cannot read data/tags=1/part.parquet, tags=1/part.parquet or labels=2.csv.",
        "Cannot read tags=sea.",
        "Use Corrector(rules=edited, mine=False) or `f(x, tags=1)`.",
        "Pass sample_weight= or cv=3.",
        "Pass --hierarchy separator=. or --where tags=1.",
    ],
)
def test_other_text_is_unchanged(message):
    assert render_flags(message, FLAGS) == message


def test_each_command_renders_its_own_flags():
    flags = collect_flags(get_command(app).commands["predict"].params)
    assert render_flags("Pass trusted= or precision=.", flags) == "Pass --trust or precision=."
