"""Reads a page of the manual as a reader would follow it, and compares what it shows with what is printed."""

import re
from dataclasses import dataclass, field

BLOCK = re.compile(r"^(?:.*`(?P<file>[^`]+)`:\n\n)?```(?P<language>\w*)\n(?P<text>(?s:.*?))^```", re.MULTILINE)
PROMPT = re.compile(r"(?:(?P<account>[\w-]+)@(?P<machine>[\w-]+)[$#]|\$) (?P<command>.*)")
# A token or a pin, of which the page shows the start.
SHORTENED = re.compile(r"(?:muster_[a-z]+_|sha256:)[0-9a-f]+…")
# What differs from one run to the next: as the page shows it, and what may be printed in its place.
VARYING = {
    r"…": r".*",
    r"\b(?:[0-9a-f]{8}){1,2}\b": r"[0-9a-f]+",
    r"\b\d[\d.]* (?:[KMGT]i)?B\b": r"[\d.]+ \w*B",
    r"\b\d[\d.]*m?s\b": r"[\d.]+m?s",
    r"\b\d+(?:\.\d+){3}(?::\d+)?\b": r"[\d.:]+",
    r"\b\d+\.\d+\b": r"[\d.]+",
    r"\b\d+ / \d+\b": r"\d+ / \d+",
    r"\s+": r"\s+",
}


@dataclass
class Step:
    """A command after a prompt. `files` are those that the page has shown since the last one."""

    account: str | None
    machine: str | None
    command: str
    files: dict[str, str]
    shown: list[str] = field(default_factory=list)


def read(page):
    """The steps of its `console` blocks, and the lines of the other blocks that are not files."""
    steps, files, others = [], {}, []
    for block in BLOCK.finditer(page.read_text()):
        if block["language"] == "console":
            for line in block["text"].splitlines():
                if prompt := PROMPT.fullmatch(line):
                    steps.append(Step(**prompt.groupdict(), files=files))
                    files = {}
                elif line.strip():
                    steps[-1].shown.append(line.strip())
        elif block["file"]:
            files[block["file"]] = block["text"]
        else:
            others += [line.split("#")[0].strip() for line in block["text"].splitlines()]
    return steps, others


def pattern(line):
    """Each shortened secret is a group."""
    places = {SHORTENED.pattern: r"(\S+)", **VARYING}
    printed = list(places.values())
    pieces = re.finditer("|".join(f"({shown})" for shown in places) + "|.", line)
    return "".join(printed[it.lastindex - 1] if it.lastindex else re.escape(it[0]) for it in pieces)


def compare(shown, printed):
    """Asserts that each line that is shown was printed, in that order. Returns the shortened secrets, in full."""
    lines, secrets = map(str.strip, printed.splitlines()), {}
    for line in shown:
        match = next(filter(None, map(re.compile(pattern(line)).fullmatch, lines)), None)
        assert match, f"the page shows\n{line}\nbut the command printed\n{printed}"
        secrets.update(zip(SHORTENED.findall(line), match.groups(), strict=True))
    return secrets
