"""The manual's examples run, and its links lead somewhere."""

import inspect
import json
import re
import textwrap

import pytest

from tests.manual import ROOT, program_of
from tpullm import Engine, SamplingParams
from tpullm.layers import Decoder
from tpullm.models import registry

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
MARKERS = {
    "README": "hub",
    "caching": "slow",
    "chat": "hub",
    "checkpoints": "hub thorough",
    "compression": "hub",
    "datasets": "hub",
    "determinism": "hub thorough",
    "embeddings": "hub",
    "extending": "oracle",
    "generating": "hub",
    "images": "hub",
    "inspecting": "",
    "invariants": "",
    "kernel": "thorough",
    "load": "",
    "lora": "hub",
    "models": "hub thorough",
    "openai": "hub",
    "quantization": "hub thorough",
    "research": "hub",
    "rl": "hub",
    "scaling": "hub thorough",
    "scheduling": "slow",
    "scoring": "hub",
    "speculation": "hub thorough",
    "structured-output": "hub",
    "testing": "",
    "tools": "hub",
    "traces": "",
    "trainer": "hub thorough",
    "training": "hub thorough",
    "vllm": "hub thorough",
}
"""The markers of each page that has examples. The architecture page only quotes the source."""


def marked(page):
    marks = [getattr(pytest.mark, marker) for marker in MARKERS[page.stem].split()]
    return pytest.param(page, marks=marks, id=page.stem)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if page.stem in MARKERS])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    exec(compile(program_of(page), page, "exec"), {})


def test_every_page_with_examples_is_run():
    assert {page.stem for page in PAGES if program_of(page)} - {"architecture"} == set(MARKERS)


def test_the_architecture_page_quotes_the_source_and_names_its_files():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    quoted = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert quoted == [
        textwrap.dedent(inspect.getsource(method)) for method in (Engine.step, Decoder.__call__)
    ]
    paths = re.findall(r"`(\w+/[\w/]*\w\.py)`", page.replace("src/tpullm/", ""))
    assert paths and [path for path in paths if not (ROOT / "src/tpullm" / path).exists()] == []


def test_the_reference_has_every_option_field_and_method():
    documented = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text("utf-8")))
    methods = [name for name in dir(Engine) if not name.startswith("_")]
    names = {*inspect.signature(Engine).parameters, *inspect.signature(SamplingParams).parameters, *methods}
    assert names - documented == set()


def test_the_models_page_has_every_family():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/models.md").read_text("utf-8")))
    assert {name.removesuffix("_text") for name in registry.FAMILIES} - documented == set()


def prose_of(path):
    """Return the Markdown of a page or a notebook, without its blocks of code."""
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors_of(target))


def links_of(path):
    return [link for link in re.findall(r"\]\((\S+?)\)", prose_of(path)) if "://" not in link]


def test_a_broken_link_is_recognized():
    readme = ROOT / "README.md"
    assert resolves("#limits", readme) and resolves("docs/tpu.md#will-it-fit", readme)
    assert not resolves("docs/no-such-page.md", readme) and not resolves("docs/tpu.md#limits", readme)


def test_links_resolve():
    sources = [*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md"]
    assert [
        (path.name, link) for path in sources for link in links_of(path) if not resolves(link, path)
    ] == []


def test_the_readme_links_every_page_and_notebook():
    assert {*PAGES[1:], *NOTEBOOKS} <= {ROOT / link for link in links_of(ROOT / "README.md")}


def test_the_pages_that_the_code_cites_exist():
    sources = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    cited = {
        link for path in sources for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", path.read_text("utf-8"))
    }
    assert cited and [link for link in cited if not resolves(link, ROOT / "README.md")] == []


def test_the_files_that_the_pages_name_exist():
    pattern = r"\b(?:src|tests|benchmarks|examples)/[\w./-]*\w"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []
