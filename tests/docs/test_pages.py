"""The docs' examples run, their links lead somewhere, and their lists are complete."""

import ast
import doctest
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import qpool
from qpool._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_commands(text):
    """Each `$ qpool ...` must print what follows it, where `...` stands for anything."""
    for part in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = part.partition("\n")
        program, *arguments = shlex.split(command, comments=True)
        assert program == "qpool"
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        printed, shown = (re.sub("─+", "─", each) for each in (result.output, shown))
        assert not shown or doctest.OutputChecker().check_output(shown, printed, FLAGS), (
            result.output
        )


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


def codes_in_source():
    fillings = {"option": ("kernel", "stride", "dilation"), "role": ("dst", "indices")}
    for path in Path(qpool.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Problem", "warning"):
                match node.args[0]:
                    case ast.Constant(code):
                        yield code
                    case ast.JoinedStr([ast.FormattedValue(ast.Name(name)), ast.Constant(end)]):
                        yield from (start + end for start in fillings[name])
                    case other:
                        assert ast.unparse(other) == "code", f"an unreadable code in {path}"


def test_the_problem_codes_are_all_listed():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/problems.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", "".join(rows))) == set(codes_in_source())


def test_every_runtime_is_in_both_tables():
    page = (ROOT / "docs/runtimes.md").read_text().partition("## What is not imitated")[0]
    listed = re.findall(r"`(.*?)`", "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert listed == 2 * list(qpool.runtimes.names())


def test_a_custom_runtime_takes_under_30_lines():
    (source,) = [text for _, text in blocks(ROOT / "docs/runtimes.md") if "(Runtime)" in text]
    assert len(source.splitlines()) < 30
