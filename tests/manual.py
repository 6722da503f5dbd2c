"""The pages of the manual, and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
DEMO_FOLDER = re.compile(r"demo's folder|`sparkugc-demo`, and save")


def opening_example(page):
    """The blocks of code, with their languages, of the section that says that it runs in the demo's folder."""
    section = next(filter(DEMO_FOLDER.search, re.split(r"^## ", page.read_text(), flags=re.MULTILINE)), "")
    return CODE.findall(section)
