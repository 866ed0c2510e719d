"""A place in the user's program."""

from __future__ import annotations

import os
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Source:
    """The user's line that made a node. `text` is that line as it stood, without its indent."""

    file: str
    line: int
    text: str
    span: tuple[int, int] | None = None
    """The columns of `text` that hold the expression."""
    cell: int | None = None
    """The execution count of the notebook cell, if the line is in one."""
    via: str | None = None
    """The library function that the line called, such as "adam" or "softmax"."""
    caller: Source | None = field(default=None, compare=False)
    """For a line of an installed library, the innermost line of the user's that led to it."""

    @property
    def place(self) -> str:
        """Where the line is: "cell 4, line 7" or "model.py, line 7"."""
        where = os.path.basename(self.file) if self.cell is None else f"cell {self.cell}"
        return f"{where}, {self.unit} {self.line}" if self.line else where

    @property
    def unit(self) -> str:
        """What `line` counts."""
        return "node" if self.file.endswith(".onnx") else "line"

    @property
    def expression(self) -> str:
        """The part of the line that made the node."""
        return self.text[slice(*self.span)] if self.span else self.text

    @property
    def targets(self) -> list[str]:
        """The variables that the line assigns the expression to, if that is all that it does."""
        if self.span is None or self.text[self.span[1] :].strip()[:1] not in ("", "#"):
            return []
        left, equals, rest = self.text[: self.span[0]].partition("=")
        names = [name.strip() for name in left.split(",")]
        plain = equals and not rest.strip() and all(name.isidentifier() for name in names)
        return names if plain else []

    @property
    def target(self) -> str | None:
        """The variable that the line assigns the expression to, if there is just one."""
        names = self.targets
        return names[0] if len(names) == 1 else None

    def quoted(self, indent: str = "  ") -> str:
        """The place and the line, with the expression underlined."""
        if not self.text:
            return indent + self.place
        head = f"{indent}{self.place}:  "
        if self.span is None or self.expression == self.text:
            return head + self.text
        start, end = self.span
        return f"{head}{self.text}\n{' ' * (len(head) + start)}{'^' * (end - start)}"

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.text else self.place
