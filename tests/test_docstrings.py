"""Every public function, class and method has a numpydoc docstring that matches its signature."""

import inspect
from enum import Enum

import pytest
import torch
from numpydoc.docscrape import NumpyDocString

import entail_logic
import entail_logic.torch


def iterate_public_objects():
    """Yield each public name, and the public methods that this package defines on its classes."""
    for module in (entail_logic, entail_logic.torch):
        for name in module.__all__:
            value = getattr(module, name)
            yield pytest.param(value, id=name)
            if not inspect.isclass(value):
                continue
            for member_name, member in inspect.getmembers(value, inspect.isroutine):
                is_defined_here = (getattr(member, "__module__", "") or "").startswith(
                    "entail_logic"
                )
                is_torch_hook = hasattr(torch.nn.Module, member_name) and member_name != "forward"
                if (
                    is_defined_here
                    and not is_torch_hook
                    and not member_name.startswith("_")
                    and callable(member)
                ):
                    yield pytest.param(member, id=f"{name}.{member_name}")


def get_documented_names(docstring, *sections):
    return {
        name.strip().lstrip("*\\")
        for section in sections
        for entry in docstring[section]
        for name in entry.name.split(",")
    }


@pytest.mark.parametrize("value", list(iterate_public_objects()))
def test_docstring_names_each_parameter_and_the_result(value):
    docstring = NumpyDocString(inspect.getdoc(value) or "")
    assert "".join(docstring["Summary"]), "There is no summary."
    if inspect.isclass(value) and issubclass(value, BaseException | Enum):
        return
    signature = inspect.signature(value)  # this fails if an annotation's name is not imported
    expected = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    documented = get_documented_names(docstring, "Parameters", "Other Parameters")
    if inspect.isclass(value):  # the fields of a result type are its attributes
        assert expected - documented - get_documented_names(docstring, "Attributes") == set()
        return
    keyword_groups = {
        name for name, item in signature.parameters.items() if item.kind is item.VAR_KEYWORD
    }
    if keyword_groups and documented - expected:  # the keywords are documented one by one
        expected, documented = expected - keyword_groups, documented & expected - keyword_groups
    assert documented == expected
    if signature.return_annotation not in (None, signature.empty):
        assert docstring["Returns"] or docstring["Yields"], "There is no Returns section."
