"""A DataLoader's drop_last=True, as a plan."""

from collections.abc import Sequence

from runner.errors import InputError
from runner.plan import Plan, Rows


class WholeBatches:
    def __init__(self, plan: Plan, size: int) -> None:
        self._plan, self.steps_per_epoch = plan, plan.rows_per_epoch // size
        if not self.steps_per_epoch:
            raise InputError(
                f"train_dataloader has drop_last=True, and {plan.rows_per_epoch} rows fill no batch of {size}.\n"
                "Lower batch.size."
            )
        self.name, self.rows_per_epoch = f"{plan.name}, whole batches only", self.steps_per_epoch * size
        self.smallest_slice = min(map(len, plan.slices(0)))

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return self._plan.slices(epoch * self._plan.steps_per_epoch + index)
