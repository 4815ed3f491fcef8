"""How the training rows are assigned to slices."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from runner.contracts import Recipe
from runner.errors import InputError
from runner.plan import MAX_LISTED_ROWS, FilePlan, Plan, RowPlan
from runner.progress import warn

MAX_LISTED_IN_ALL_ORDERS = 10**9
MAX_EXTRA_STEPS = 1.05
SORTED = "The training files' rows are sorted by their target"


@runtime_checkable
class Streamed(Protocol):
    """A data set whose rows are numbered through its files, and are cheap to read a block at a time."""

    file_rows: Sequence[int]
    block_rows: int

    def read_in_streams(self, count: int) -> None:
        """Expect up to `count` files to be read side by side."""


@runtime_checkable
class Indexed(Streamed, Protocol):
    """Streamed data that has been read through once."""

    is_sorted: bool
    """Whether its blocks differ so much in their targets that a batch would not resemble the whole."""
    may_be_rearranged: bool
    """False for a run that an earlier release stored, which dealt whole files in any case."""

    def hold(self) -> bool:
        """Keep all rows in memory. False if they are too many."""


@dataclass(frozen=True)
class Data:
    """Cut each global batch into slices."""

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        return _row_plan(data, recipe, seed, shuffle)


@dataclass(frozen=True)
class File:
    """Deal whole files to one stream per slice, so that a replica reads only its own."""

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        if not isinstance(data, Streamed):
            raise InputError(
                "sharding=file deals whole files, and this data is not streamed from files.\n"
                "Set sharding=auto, or use data=shards."
            )
        data.read_in_streams(recipe.slices)
        plan = FilePlan(data.file_rows, data.block_rows, recipe, seed, shuffle)
        if _has_short_batches(plan, recipe):
            rows = plan.rows_per_epoch / plan.steps_per_epoch
            warn(
                f"The files fill the {recipe.slices} slices unevenly, so a batch has {rows:.0f} rows on average, and "
                f"not {recipe.size}. A new run with sharding=auto would fill them."
            )
        if shuffle and isinstance(data, Indexed) and data.is_sorted:
            warn(f"{SORTED}, and are not mixed. A new run with sharding=auto would mix them, or refuse.")
        return plan


@dataclass(frozen=True)
class Auto:
    """The policy that suits the data, whatever the layout."""

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        if not (isinstance(data, Indexed) and data.may_be_rearranged):
            return (File() if isinstance(data, Streamed) else Data()).plan(data, recipe, seed, shuffle)
        if shuffle and data.is_sorted:
            if data.hold():
                return Data().plan(data, recipe, seed, shuffle)
            raise InputError(
                f"{SORTED}, and they are too many to mix in memory.\n"
                "Shuffle the rows when you write the files, or set sharding=file to train on them as they are."
            )
        data.read_in_streams(recipe.slices)
        plan = FilePlan(data.file_rows, data.block_rows, recipe, seed, shuffle)
        if _has_short_batches(plan, recipe):
            return FilePlan(data.file_rows, data.block_rows, recipe, seed, shuffle, cuts_files=True)
        return plan


@dataclass(frozen=True)
class Off:
    """Read `orders` independent orders of all rows, as if each replica read everything."""

    orders: int

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        if (rows := len(data)) <= MAX_LISTED_ROWS and rows * self.orders > MAX_LISTED_IN_ALL_ORDERS:
            raise InputError(
                f"sharding=off would list {self.orders:,} orders of {rows:,} rows in every process, and can list "
                f"{MAX_LISTED_IN_ALL_ORDERS:,} rows in all.\nLower scaling.factor, or set sharding=auto."
            )
        return _row_plan(data, recipe, seed, shuffle, self.orders)


def _has_short_batches(plan: Plan, recipe: Recipe) -> bool:
    return plan.steps_per_epoch > MAX_EXTRA_STEPS * -(-plan.rows_per_epoch // recipe.size)


def _row_plan(data: Sized, recipe: Recipe, seed: int, shuffle: bool, orders: int = 1) -> Plan:
    if isinstance(data, Streamed) and not (isinstance(data, Indexed) and data.hold()):
        warn(
            "This sharding keeps an order of all rows in memory, and has every replica read every file. "
            "For large data, set sharding=file."
        )
    return RowPlan(len(data), recipe, seed, shuffle, orders)
