"""Programs in files of their own, and following a printed fix as a person would."""

import itertools
import re
import textwrap

_numbers = itertools.count()
_CODE = r"(.+?)"
_REASON = "so that|as jitter|to part|to floor|but only|which"
_END = rf"(?:, (?:{_REASON}) .*?|: [a-z ]+)?\.(?= On | \(\d\)|$)"


def run(folder, text, names):
    """Run some code from a new file, and give its variables."""
    path = folder / f"program_{next(_numbers)}.py"
    path.write_text(textwrap.dedent(text))
    names = dict(names)
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names


def followed(text, diagnosis):
    """The program with each "write …" of the first fix typed in."""
    fix, lines = diagnosis.fixes[0], textwrap.dedent(text).split("\n")
    steps = re.findall(rf"On line (\d+), write {_CODE}{_END}", fix.text)
    assert steps, fix.text
    for line, swaps in steps:
        for swap in swaps.split(" and "):
            new, _, old = swap.partition(" in place of ")
            old = old or fix.source.expression
            assert old in lines[int(line) - 1]
            lines[int(line) - 1] = lines[int(line) - 1].replace(old, new, 1)
    return "\n".join(lines)
