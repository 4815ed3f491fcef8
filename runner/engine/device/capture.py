"""How code inside a slice talks to the CUDA graph capture. A graph replays kernels, but no Python code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from torch import Tensor


class Uncapturable(Exception):
    """The slice must run eagerly. The message completes the sentence "The slices run eagerly, because …"."""


class Guard(NamedTuple):
    """A graph is valid only for batches where `question` gives `answer` for the tensor at `position`."""

    position: int
    question: Callable[[Any], Any]
    answer: Any


class Capture:
    current: "Capture | None" = None

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.positions = {id(tensor): position for position, tensor in enumerate(inputs)}
        self.guards: list[Guard] = []
        self.obstacle: str | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        Capture.current = self
        try:
            yield
        except Exception:
            if self.obstacle is None:
                raise
        finally:
            Capture.current = None
        if self.obstacle:  # Also if the user's code has caught the exception.
            raise Uncapturable(self.obstacle)


def is_capturing() -> bool:
    return Capture.current is not None


def prevent_capture(reason: str) -> None:
    """Call this before doing what a graph would freeze. In an eager slice it does nothing."""
    if Capture.current:
        Capture.current.obstacle = Capture.current.obstacle or reason
        raise Uncapturable(reason)


class UnknownIndex:
    """The `batch_idx` of a step that is being captured. It may be passed around, but not used."""

    def _refuse(self, *_: Any) -> NoReturn:
        prevent_capture("the step reads batch_idx")
        raise TypeError("The batch_idx of a captured step has no value.")

    __index__ = __int__ = __float__ = __bool__ = __hash__ = __str__ = __format__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __divmod__ = __pow__ = __rpow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __and__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rand__ = _refuse
