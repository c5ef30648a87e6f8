"""The manual's own examples, for tests to run."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def read_page(page):
    return (CHECKOUT / page).read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def extract_table_keys(page, heading):
    """The names in the first column of the table that has this heading."""
    table = read_page(page).partition(f"| {heading} |")[2].partition("\n\n")[0]
    keys = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert keys
    return set(keys)


def extract_commands(page):
    """The arguments of each `ctrserve` command in a page's shell blocks, and then in its tables."""
    script = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"^ctrserve (.*)", script, re.MULTILINE)
    lines += re.findall(r"\| `ctrserve (\w+ [^`]+)` \|$", read_page(page), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]
