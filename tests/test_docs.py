"""Runs each page's examples in order, with training cut to a few steps, which may fail the fit."""

import re
import shlex
from pathlib import Path

import pytest

import kacflow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# These pages carry on from the tutorial's run, and in its folder.
STORY = [TUTORIAL, *(p for p in PAGES if "[the tutorial's]" in p.read_text("utf-8").lower())]


def test_the_tutorial_and_the_guides_that_carry_on_from_it(command):
    for page in STORY:
        check_page(page, command)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in STORY], ids=lambda p: p.relative_to(ROOT).as_posix()
)
def test_examples_run_and_links_lead_somewhere(page, command):
    check_page(page, command)


def check_page(page, command):
    text = page.read_text("utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        code = re.sub(r"seconds([ =])\d+", r"steps\g<1>30", code).replace("-n 10000", "-n 20")
        if language == "toml":
            Path("problem.toml").write_text(code, "utf-8")
            assert kacflow.Problem.load("problem.toml").fields
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for words in (shlex.split(line, comments=True) for line in code.splitlines()):
                if words[:1] == ["kacflow"]:
                    status, _, messages = command(*words[1:])
                    is_cut_short = "--steps 30" in " ".join(words) and "The fit failed" in messages
                    assert status == (3 if is_cut_short else 0), messages
