"""Every Python block of the manual is a complete script, and those of the released manual still run."""

import re
import subprocess

import pytest

from tests.support import REPOSITORY_ROOT

RELEASED_COMMIT = "1ca0dca"
# A `text` block after the script and the line "Output:" holds what the script prints.
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```(?:\n\nOutput:\n\n```text\n(.*?)^```)?", re.M | re.S)


def find_blocks(pages):
    """Returns each script's test id and expected output, keyed by its source."""
    return {
        block[2]: (f"{name}:{text.count('\n', 0, block.start()) + 1}", block[3])
        for name, text in pages.items()
        for block in BLOCK.finditer(text)
    }


def read_released_pages():
    """Returns no pages in a source tree that lacks the history."""

    def run_git(*arguments):
        return subprocess.run(["git", *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout

    paths = run_git("ls-tree", "--name-only", RELEASED_COMMIT, "README.md", "docs/").split()
    return {f"released:{path}": run_git("show", f"{RELEASED_COMMIT}:{path}") for path in paths}


PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
BLOCKS = find_blocks(read_released_pages()) | find_blocks({page.name: page.read_text() for page in PAGES})


@pytest.mark.parametrize(
    ("source", "expected_output"),
    [pytest.param(source, output, id=test_id) for source, (test_id, output) in BLOCKS.items()],
)
def test_python_block_runs_and_prints_the_documented_output(source, expected_output, run_python):
    output = run_python(source).stdout
    assert expected_output in (None, output)
