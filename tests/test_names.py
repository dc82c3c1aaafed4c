import ast
from collections import defaultdict
from pathlib import Path

import entail_logic


def test_each_type_name_has_one_meaning():
    defining_files = defaultdict(list)
    for path in Path(entail_logic.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            match node:
                case (
                    ast.ClassDef(name=name)
                    | ast.TypeAlias(name=ast.Name(id=name))
                    | ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                ) if name[0].isupper() and not name.isupper():
                    defining_files[name].append(path.name)
    assert "Rules" in defining_files
    assert {name: files for name, files in defining_files.items() if len(files) > 1} == {}
