"""Collect everything that is wrong with a user's input, so that one run reports all of it."""

from collections.abc import Sequence

from cbm_core.errors import UserError

EXAMPLES = 5  # the cases that are named for one fault
MOST_SHOWN = 50  # the items in one list


class Problems:
    """A list of problems with one input, which are raised together as one `UserError`. It is true if it has any.

    Args:
        origin: The input's name, for the heading "Cannot pack ORIGIN".
        guesses: What was guessed when the input was read. They are listed too, since a wrong guess may be the cause.
        verb: The verb in that heading.
    """

    def __init__(self, origin: str, guesses: Sequence[str] = (), verb: str = "pack") -> None:
        self.origin = origin
        self.guesses = guesses
        self.verb = verb
        self._found: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, text: str) -> None:
        """Record one problem, described by `text`."""
        self._found.append(text)

    def add_cases(self, fault: str, cases: Sequence[str], count: int | None = None, remedy: str = "") -> None:
        """Record one fault with its first few cases. Do nothing if there are no cases.

        Args:
            fault: What is wrong, without a full stop.
            cases: Where it occurs, such as rows or file names.
            count: The number of cases, if `cases` holds only some of them.
            remedy: A sentence that says what to do.
        """
        count = len(cases) if count is None else count
        if count:
            more = f"; and {count - EXAMPLES:,} more" if count > EXAMPLES else ""
            self.add(f"{fault}: {'; '.join(cases[:EXAMPLES])}{more}. {remedy}".strip())

    def raise_if_any(self) -> None:
        """Raise a `UserError` that lists the recorded problems, if there are any."""
        if self._found:
            raise UserError(bullet_list(f"Cannot {self.verb} {self.origin}", [*self._found, *self.guesses]))


def bullet_list(heading: str, items: Sequence[str], whole: bool = False) -> str:
    """Return `heading` followed by `items` as bullet points. A long list is cut short, unless `whole` is true."""
    shown = len(items) if whole else MOST_SHOWN
    more = [f"and {len(items) - shown:,} more"] if len(items) > shown else []
    return "\n  - ".join([f"{heading}:", *items[:shown], *more])
