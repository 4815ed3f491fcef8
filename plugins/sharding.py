"""How the training rows are dealt to slices."""

from collections.abc import Sized
from dataclasses import dataclass

from runner.contracts import Recipe
from runner.plan import Plan, RowPlan


@dataclass(frozen=True)
class Data:
    """Cut each global batch into slices."""

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        return RowPlan(len(data), recipe, seed, shuffle)


@dataclass(frozen=True)
class Auto(Data):
    """The policy that suits the data, whatever the layout."""


@dataclass(frozen=True)
class Off:
    """Read `orders` independent orders of all rows, as if each replica read everything."""

    orders: int

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        return RowPlan(len(data), recipe, seed, shuffle, self.orders)
