"""What `help()` and an editor show of the public classes and functions."""

import inspect
from dataclasses import fields

import pytest

import tpullm
from tpullm import SamplingParams, StructuredOutputsParams, layers, testing


@pytest.mark.parametrize("cls", [SamplingParams, StructuredOutputsParams])
def test_parameters_show_their_fields_and_defaults(cls):
    shown = {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}
    assert shown == {field.name: field.default for field in fields(cls)}


def test_a_layer_and_its_subclass_show_their_own_parameters():
    class Scaled(layers.RMSNorm):
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, x):
            return x * self.factor

    assert [str(inspect.signature(shown)) for shown in (Scaled, Scaled(2))] == ["(factor)", "(x)"]


@pytest.mark.parametrize("package", [tpullm, layers, testing])
def test_nothing_public_hides_all_its_parameters(package):
    public = {name: getattr(package, name) for name in package.__all__}
    for name, cls in list(public.items()):
        if inspect.isclass(cls):
            methods = inspect.getmembers(cls, inspect.isroutine)
            public |= {f"{name}.{key}": method for key, method in methods if not key.startswith("_")}
            if issubclass(cls, BaseException) or name in ("Policy", "Drafter"):  # the last two are protocols
                del public[name]
    hiding = []
    for name, value in public.items():
        if callable(value) and (getattr(value, "__module__", None) or "").startswith("tpullm"):
            parameters = inspect.signature(value).parameters.values()
            kinds = {parameter.kind for parameter in parameters if parameter.name != "self"}
            if (
                inspect.Parameter.VAR_KEYWORD in kinds
                and inspect.Parameter.POSITIONAL_OR_KEYWORD not in kinds
            ):
                hiding.append(name)
    assert not hiding
