"""Checks that the manual matches the source code."""

import re
import runpy
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def test_configuration_page_is_current():
    expected = runpy.run_path(str(DOCS_DIRECTORY / "generate_configuration.py"))["render_page"]()
    actual = (DOCS_DIRECTORY / "configuration.md").read_text(encoding="utf-8")
    assert actual == expected, "run: python docs/generate_configuration.py"


def test_method_page_links_each_name_to_its_definition():
    links = re.findall(r"\[`([\w.]+)`\]\((\S+\.py)\)", (DOCS_DIRECTORY / "method.md").read_text(encoding="utf-8"))
    assert links
    for name, relative_path in links:
        source = (DOCS_DIRECTORY / relative_path).read_text(encoding="utf-8")
        assert re.search(rf"(def|class) {name.rpartition('.')[2]}\b", source), name
