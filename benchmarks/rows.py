"""One line of the results."""

from typing import NamedTuple

HEADER = "| Measure | Result | Target | Beside it |\n|---|---|---|---|"


class Row(NamedTuple):
    measure: str
    value: float
    target: str
    met: bool
    beside: str

    def __str__(self):
        return (
            f"| {self.measure} | {self.value:.3g} | {self.target}{'' if self.met else ', **missed**'} | {self.beside} |"
        )


def at_most(measure, value, limit, beside=""):
    return Row(measure, value, f"at most {limit:g}", value <= limit, beside)


def at_least(measure, value, limit, beside=""):
    return Row(measure, value, f"at least {limit:g}", value >= limit, beside)
