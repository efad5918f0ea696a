"""The docs' examples run, their links lead somewhere, and their lists are complete."""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from qpool._cli import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "calibration/README.md"])
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def output_of(program, arguments):
    if program == "python":
        return subprocess.check_output([sys.executable, *arguments], text=True)
    assert program == "qpool"
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    return result.output


def run_commands(text):
    """Each `$ qpool ...` must print what follows it, where `...` stands for anything."""
    for part in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = part.partition("\n")
        program, *arguments = shlex.split(command, comments=True)
        output = output_of(program, arguments)
        printed, shown = (re.sub("─+", "─", each) for each in (output, shown))
        assert not shown or doctest.OutputChecker().check_output(shown, printed, FLAGS), output


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed
            names = test.globs
        elif language == "console":
            run_commands(text)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_nothing_tells_pip_to_install_the_other_qpool():
    for path in [*PAGES, *ROOT.glob("qpool/**/*.py"), ROOT / "pyproject.toml"]:
        assert not re.search(r"qpool\[|install\W+qpool(?!-toolkit)", path.read_text()), path


def test_a_custom_runtime_takes_under_30_lines():
    source = next(
        text for _, text in blocks(ROOT / "docs/how-to/add-a-runtime.md") if "(Runtime)" in text
    )
    assert len(source.splitlines()) < 30
