"""A run's confusion matrices and a sweep's table, as wandb's own objects."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from runner.contracts import Config

MAX_CELLS = 10_000


def confusion_charts(summary: Config) -> Config:
    return {
        name: _confusion_chart(name, value, summary.get("class_names"))
        for name, value in summary["metrics"].items()
        if name.endswith("confusion_matrix") and _is_square(value)
    }


def sweep_table(header: list[str], rows: list[list[Any]]) -> Any:
    import wandb

    return wandb.Table(columns=list(header), data=_uniform(rows))


def _is_square(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(row, list) and len(row) == len(value) and not isinstance(row[0], list) for row in value
    )


def _confusion_chart(title: str, matrix: list[list[float]], class_names: Sequence[str] | None) -> Any:
    import wandb

    names = [str(name) for name in class_names or ()]
    if len(names) != len(matrix) or len(set(names)) != len(names):
        names = [str(number) for number in range(len(matrix))]
    cells = Counter({(names[i], names[j]): count or 0 for i, row in enumerate(matrix) for j, count in enumerate(row)})
    kept = cells.items() if len(cells) <= MAX_CELLS else cells.most_common(MAX_CELLS)
    columns = ["Actual", "Predicted", "nPredictions"]  # The names that wandb's own chart reads.
    table = wandb.Table(columns=list(columns), data=[[*pair, count] for pair, count in kept])
    return wandb.plot_table("wandb/confusion_matrix/v1", table, {name: name for name in columns}, {"title": title})


def _uniform(rows: list[list[Any]]) -> list[list[Any]]:
    """Convert columns of mixed types to text, since wandb refuses them."""
    kept = [_is_numbers_or_flags(column) for column in zip(*rows, strict=True)]
    return [[cell if keep or cell is None else str(cell) for cell, keep in zip(row, kept, strict=True)] for row in rows]


def _is_numbers_or_flags(column: Sequence[Any]) -> bool:
    types = {type(cell) for cell in column if cell is not None}
    return types <= {int, float} or types == {bool}
