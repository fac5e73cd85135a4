"""Lengths of training or of time, such as "5 epochs", "600 steps", "5%" and "10 minutes"."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}
_PATTERN = re.compile(r"(?P<amount>(\d[\d_]{0,17}\.?\d{0,17}|\.\d{1,17})(e[+-]?\d{1,2})?)\s*(?P<unit>%|[a-z]+)")


@dataclass(frozen=True)
class Duration:
    amount: Decimal  # not a float: 0.1 epochs of 30 examples must not round up to 4
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:f}{'' if self.unit == '%' else ' '}{self.unit}"

    @property
    def seconds(self) -> float | None:
        """The length on the clock, or None for a length of training."""
        return float(self.amount) * SECONDS[self.unit] if self.unit in SECONDS else None

    def examples(self, *, step: int, epoch: int, whole: int = 0) -> Fraction:
        """The length in examples, given those of a step, an epoch and the whole run."""
        per_hundred = {"steps": 100 * step, "epochs": 100 * epoch, "%": whole}[self.unit]
        return Fraction(self.amount) * per_hundred / 100


def parse_duration(value: object, units: tuple[str, ...], *, allow_zero: bool = False) -> Duration:
    text = str(value).strip().lower()
    if text == "0":  # zero is the same in every unit
        text = f"0 {units[0]}"
    match = _PATTERN.fullmatch(text)
    unit = next((unit for unit in units if match and match["unit"] in (unit, unit.removesuffix("s"))), None)
    if match is None or unit is None:
        raise ValueError(f'should be a number and a unit ({", ".join(units)}), such as "10 {units[0]}"')
    amount = Decimal(match["amount"])
    if amount == 0 and not allow_zero:
        raise ValueError("should be more than zero")
    if unit == "%" and amount > 100:
        raise ValueError("should be at most 100%")
    return Duration(amount, unit)
