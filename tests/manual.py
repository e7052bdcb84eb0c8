"""The manual's pages and their examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [text for named, text in FENCE.findall(PAGES[page]) if named == language]


def commands(page):
    """The arguments of each `onecard` at a prompt."""
    lines = re.findall(r"(?m)^\$ (?:sudo -u \w+ )?(?:\S+/)?onecard (.*)", "".join(blocks(page, "console")))
    return [shlex.split(line.removesuffix("&"), comments=True) for line in lines]
