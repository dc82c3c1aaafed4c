import re
import shlex


def test_demo_improves_map_keeps_edits_and_prints_valid_commands(cli, tmp_path):
    directory = tmp_path / "my demo"
    directory.mkdir()
    (directory / "rules.pl").write_text(edited := 'implies("three", "odd").\n')
    result = cli("demo", "-o", directory)
    assert result.code == 0
    assert (directory / "rules.pl").read_text() == edited

    before, after = re.search(r"mean average precision +(\S+) +(\S+)", result.out).groups()
    assert float(after) > float(before) + 0.01
    assert "0.022 0.096 0.345 0.305 0.850 0.064" in result.out
    commands = re.findall(r"^  entail-logic (.*)", result.out, re.MULTILINE)
    assert [cli(*shlex.split(command)).code for command in commands] == [0, 0]
