import pytest

from tpullm.errors import RequestError
from tpullm.text.chat import sandbox
from tpullm.text.chat.rendering import ChatTemplate

TURNS = "{% for i in turns %}{% for j in turns %}{% for k in turns %}BODY{% endfor %}{% endfor %}{% endfor %}"


def looping(body):
    return "{% set turns = range(9999) | list %}{% set ns = namespace(s='ab') %}" + TURNS.replace(
        "BODY", body
    )


def render(source):
    return ChatTemplate(source).render([{"role": "user", "content": ""}], {})


@pytest.mark.parametrize(
    "source",
    [
        looping(""),
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
    ids=["loops", "macros"],
)
def test_a_template_that_never_ends_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    with pytest.raises(RequestError, match="still running"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**12 }}",
        looping("text"),
        looping("{% set ns.s = ns.s + ns.s %}"),
        looping("{% set ns.s = ns.s ~ ns.s %}"),
        looping("{% set ns.s %}{{ ns.s }}{{ ns.s }}{% endset %}"),
    ],
    ids=["*", "output", "+", "~", "set"],
)
def test_text_that_grows_without_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_TEXT", 20_000)
    with pytest.raises(RequestError, match="limit of 20,000 characters"):
        render(source)


def test_a_huge_number_is_not_worked_out():
    with pytest.raises(RequestError, match="bits"):
        render("{{ 9 ** (9 ** 9) }}")


def test_a_checked_loop_still_knows_its_place():
    body = "{{ loop.previtem }}{{ x }}{{ loop.revindex }}/{{ loop.length }}{{ '.' if loop.last }}"
    source = (
        "{% for x in 'abc' if x != 'b' %}" + body + "{% endfor %}{% for x in nil %}{% else %}!{% endfor %}"
    )
    assert render(source) == "a2/2ac1/2.!"
