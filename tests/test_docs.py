"""The manual's relative links lead somewhere, its index leads to every page, and its first commands work."""

import re
import shlex
import shutil

import pytest

from tests.support.runs import REPOSITORY

INDEX = REPOSITORY / "docs/README.md"
README, TUTORIAL = REPOSITORY / "README.md", REPOSITORY / "docs/tutorial.md"
PAGES = [REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_and_anchors_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    assert {target for target, _ in links(INDEX)} == set(PAGES) - {INDEX}


@pytest.mark.slow
@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)
def test_the_commands_work_as_written(command, page, tmp_path):
    shutil.copy(REPOSITORY / "tests/support/scripts/parts.py", tmp_path)
    shutil.copy(REPOSITORY / "tests/support/scripts/with_argparse.py", tmp_path / "train.py")
    (tmp_path / "my.csv").write_text("x,label\n" + "".join(f"{row / 7},{'ab'[row > 50]}\n" for row in range(100)))
    text = page.read_text(encoding="utf-8").replace(" && lockstep", "\nlockstep")
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("".join(re.findall(r"(?s)```yaml\n(.*?)```", text)))
    found = re.findall(r"^(?:\$ )?(?:lockstep|python -m runner) (.*)\n(Error: .*)?", text, re.MULTILINE)

    assert len(found) > 3
    for line, error in found:
        assert error in command(*shlex.split(line, comments=True), code=2 if error else 0).stderr
        (tmp_path / "result.pt").unlink(missing_ok=True)
