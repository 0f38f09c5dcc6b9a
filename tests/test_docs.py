"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"


@pytest.mark.slow
def test_the_tutorials_program_reads_storage_once_and_then_loads_from_a_peer(registry, stack, tmp_path):
    (program,) = blocks("docs/tutorial.md", "python")
    (tmp_path / "replica.py").write_text(program)
    printed = []
    for _ in range(2):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen([sys.executable, "replica.py"], cwd=tmp_path, **pipes))
        stack.callback(process.kill)
        printed.append(process.stdout.readline())
    assert printed == blocks("docs/tutorial.md", "text")


def test_the_references_python_example(registry, new_peer):
    from tests.support.workers import fill, random_weights, same

    (example,), model, served = blocks("docs/configuration.md", "python"), random_weights(0), []
    exec(example, {"model": model, "read_from_storage": lambda: fill(model, 1), "serve_requests": served.append})
    assert same(served[0], random_weights(1))


def test_the_test_plan_names_only_tests_and_benchmarks_that_exist():
    rows = [line for line in (ROOT / "ci/TEST_PLAN.md").read_text().splitlines() if line.startswith("| ")]
    claims = [row for row in rows if not row.startswith("| Claim")]
    assert len(claims) > 40
    for row in claims:
        named = re.findall(r"`((?:tests|benchmarks)/[\w/]+\.py)(?:::(\w+))?`", row)
        assert named or row.endswith("| None |"), row
        for path, name in named:
            assert f"\ndef {name or 'run'}(" in (ROOT / path).read_text(), (path, name)
