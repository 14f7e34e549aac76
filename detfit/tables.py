"""Tables for the terminal."""

from collections.abc import Sequence

from tabulate import tabulate

from detfit.messages import printable


def table(rows: Sequence[Sequence[object]], align: str = "right") -> str:
    """The first column is set to the left. Cells stay text, so that a class called 007 keeps its name."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    alignment = ["left", *[align] * (len(cells[0]) - 1)]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, colalign=alignment)
