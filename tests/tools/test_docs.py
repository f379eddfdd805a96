"""The docs' Python examples run, their links resolve, and they list every field of `Config`."""

import dataclasses
import re

import pytest
from cases import ROOT

import dspark

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.stem)
def test_docs_examples_run(page):
    """Run a page's code blocks in order, in one namespace."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    assert blocks
    namespace = {}
    for block in blocks:
        exec(block, namespace)


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_docs_links_resolve(page):
    for path, anchor in re.findall(r"]\(([\w./-]+\.md)?#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert anchor in get_heading_anchors(target) | {""}, (
            f"{target.name} has no heading {anchor}"
        )


def test_config_docs_list_every_field():
    documented = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert set(documented) == {f.name for f in dataclasses.fields(dspark.Config)}


@pytest.mark.parametrize(("w1", "w2"), [("markov_w1", "markov_w2"), ("embed", "head")])
def test_docs_name_markov_weights_of_v4_and_v41(w1, w2):
    text = (ROOT / "docs/how-it-works.md").read_text()
    for argument, name in (("w1", w1), ("w2", w2)):
        assert re.search(rf"`{argument}`.*`mtp\.2\.markov_head\.{name}\.weight`", text)
