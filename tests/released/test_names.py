"""Every name, parameter and flag that a released manual documents exists."""

import contextlib
import importlib
import inspect
import re
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tpullm import Engine, InvariantViolation, SamplingParams, bench
from tpullm.testing import FaultyModel, ToyModel, toy_engine

LINES = [
    line
    for path in sorted(Path(__file__).parent.glob("*/names.txt"))
    for line in path.read_text("utf-8").splitlines()
    if line and not line.startswith("#")
]
NEEDS_AN_EXTRA = {"tpullm.evaluation": pytest.mark.oracle, "tpullm.integrations.tunix": pytest.mark.tunix}


def lines_like(pattern):
    """Return the lines that match, each with the marker of any extra that it needs."""
    return [
        pytest.param(line, id=line, marks=[mark for name, mark in NEEDS_AN_EXTRA.items() if name in line])
        for line in LINES
        if re.match(pattern, line)
    ]


ATTRIBUTES, PARAMETERS, FLAGS = lines_like(r"[\w.]+: "), lines_like(r"[\w.]+\("), lines_like(r"\$ ")


@pytest.fixture(scope="module")
def objects(tiny_llama):
    """The objects that the manual describes without saying where their classes are."""
    toy = toy_engine()
    toy.add_request([1, 2, 3], SamplingParams())
    step = toy.step()
    Engine(faulty := FaultyModel(ToyModel()))
    with Engine(tiny_llama, record=True) as engine:
        template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        yield SimpleNamespace(
            engine=engine,
            conversation=engine.conversation([{"role": "user", "content": "Hi"}], chat_template=template),
            step=step,
            row=step.plan.rows[0],
            event=step.events[0],
            output=step.outputs[0],
            completion=engine.generate("Hi", SamplingParams(max_tokens=0))[0].outputs[0],
            state=toy.state(),
            view=toy.state().running[0],
            stats=toy.stats(),
            faulty=faulty,
            violation=InvariantViolation("queues", "an example"),
            report=bench.run(bench.Simulator(lambda plan: 0.01), bench.synthetic(1, 2, 2)),
        )


def resolve(path, objects):
    if not path.startswith("tpullm"):
        return attrgetter(path)(objects)
    parent, _, name = path.rpartition(".")
    # As `from parent import name` does: `tpullm.testing.replay` is the function, and not its module.
    if parent and hasattr(owner := resolve(parent, objects), name):
        return getattr(owner, name)
    return importlib.import_module(path)


def has_attribute(thing, name):
    """Say whether `thing` has it. For a class, a field that only its instances hold counts too."""
    if inspect.ismodule(thing):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"{thing.__name__}.{name}")  # a submodule is an attribute once imported
    return hasattr(thing, name) or name in getattr(thing, "__dataclass_fields__", ())


def mismatches(documented, function):
    """Return the documented parameters that `function` lacks, has moved, or gives another default."""
    actual = inspect.signature(function).parameters
    positional = [name for name, parameter in actual.items() if parameter.kind != parameter.KEYWORD_ONLY]
    shown = inspect.signature(eval(f"lambda {documented}: None")).parameters.values()
    return [
        parameter.name
        for place, parameter in enumerate(shown)
        if parameter.name not in actual
        or (parameter.kind != parameter.KEYWORD_ONLY and positional[place : place + 1] != [parameter.name])
        or parameter.default not in (parameter.empty, actual[parameter.name].default)
    ]


def test_every_line_has_one_of_the_forms():
    assert len(ATTRIBUTES) + len(PARAMETERS) + len(FLAGS) == len(LINES) > 0


def test_a_break_is_recognized():
    documented = "a, b=1, *, c"
    assert mismatches(documented, lambda a, b=1, more=0, *, d=0, c=2: None) == []
    assert mismatches(documented, lambda b, a=1, *, c: None) == ["a", "b"]
    assert mismatches(documented, lambda a, b=2, *, c: None) == ["b"]
    assert mismatches(documented, lambda a, *, b=1: None) == ["b", "c"]
    assert not has_attribute(bench, "no_such_name")


@pytest.mark.parametrize("line", ATTRIBUTES)
def test_attributes(line, objects):
    path, names = line.split(": ")
    thing = resolve(path, objects)
    assert [name for name in names.split() if not has_attribute(thing, name)] == []


@pytest.mark.parametrize("line", PARAMETERS)
def test_parameters(line, objects):
    path, documented = line.removesuffix(")").split("(", 1)
    assert mismatches(documented, resolve(path, objects)) == []


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("line", FLAGS)
def test_flags(line, monkeypatch, capsys):
    module, *words = line.split()[1:]
    subcommand = [word for word in words if not word.startswith("-")]
    monkeypatch.setattr(sys, "argv", [module, *subcommand, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(module, run_name="__main__")
    usage = capsys.readouterr().out
    assert set(words) <= set(re.findall(r"[\w-]+", usage.partition("\n\n")[0]))
