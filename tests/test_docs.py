"""The code in the README and the docs runs, and their links lead somewhere."""

import importlib
import re

import pytest

from tests.support.processes import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """A block is left out if a comment before it says why."""
    blocks = re.finditer(
        r"^(<!-- not run: [^\n]+-->\s*)?```python\n((?s:.*?))^```", text(page), re.M
    )
    return "\n".join(block[2] for block in blocks if not block[1])


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs_as_one_script(page, vulkan, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page), encoding="utf-8")
    output, errors = run_script(
        f"""
        import runpy
        os.chdir({str(tmp_path)!r})
        runpy.run_path("page.py", run_name="__main__")
        print("reached the end")
        """,
        LAZYML_BACKEND="vulkan",
    )
    assert output.endswith("reached the end\n") and "Validation Error" not in output + errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_repository_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in text(PAGES[0])] == []


def test_the_api_page_has_every_public_name():
    page = text(ROOT / "docs" / "api.md")
    words = set(re.findall(r"\w+", "".join(re.findall(r"`[^`]+`", page))))
    for package in ["", *re.findall(r"^\| `lm(\.[\w.]+)` \|", page, re.M)]:
        assert set(importlib.import_module(f"lazyml{package}").__all__) - words == set()
