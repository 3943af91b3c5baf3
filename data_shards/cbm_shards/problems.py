"""Collects what is wrong with the input, so that one pass reports all of it."""

from collections.abc import Sequence

from cbm_core.errors import UserError

EXAMPLES = 5
MOST_SHOWN = 50


class Problems:
    def __init__(self, origin: str, guesses: Sequence[str] = (), verb: str = "pack") -> None:
        """`guesses` are those made in reading the input, which may be the cause."""
        self.origin, self.guesses, self.verb = origin, guesses, verb
        self._found: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, text: str) -> None:
        self._found.append(text)

    def add_cases(self, fault: str, cases: Sequence[str], count: int | None = None, remedy: str = "") -> None:
        """One fault with its first few cases. `count` is their number, if `cases` holds only some."""
        count = len(cases) if count is None else count
        if count:
            more = f"; and {count - EXAMPLES:,} more" if count > EXAMPLES else ""
            self.add(f"{fault}: {'; '.join(cases[:EXAMPLES])}{more}. {remedy}".strip())

    def raise_if_any(self) -> None:
        if self._found:
            raise UserError(listing(f"Cannot {self.verb} {self.origin}", [*self._found, *self.guesses]))


def listing(heading: str, items: Sequence[str], whole: bool = False) -> str:
    shown = len(items) if whole else MOST_SHOWN
    more = [f"and {len(items) - shown:,} more"] if len(items) > shown else []
    return "\n  - ".join([f"{heading}:", *items[:shown], *more])
