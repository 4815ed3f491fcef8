"""This replica's rows of a step's gradients, summed along the tree as the slices arrive."""

from collections.abc import Callable, Iterable

from torch import Tensor

from runner import tree
from runner.engine import Tensors

Nodes = dict[tree.Span, Tensor | None]
"""The finished nodes of one parameter's tree. None stands for slices that gave it no gradient."""


class TreeSums:
    """Sums along the tree, adding a node to its sibling as soon as both exist, so that few are kept at a time."""

    def __init__(self, count: int, on_disorder: Callable[[str], None]) -> None:
        self._count, self._on_disorder = count, on_disorder
        self._nodes: dict[str, Nodes] = {}
        self._closed = 0
        self._parents: dict[tree.Span, tree.Span] = {}
        inner = [(0, count)]
        while inner:
            if (node := inner.pop())[1] - node[0] > 1:
                self._parents |= dict.fromkeys(tree.children(node), node)
                inner += tree.children(node)

    def add(self, name: str, slices: Iterable[tuple[int, Tensor]]) -> None:
        """Add slices' gradients. They may be views of a buffer: they are overwritten, and none is kept."""
        if name not in self._nodes:
            self._nodes[name] = dict.fromkeys(tree.subtrees(range(self._closed), self._count))
        nodes = self._nodes[name]
        for index, gradient in slices:
            if span := _covering(nodes, index):
                self._on_disorder(name)
                nodes[span] = _add(nodes[span], gradient)
            else:
                self._insert(nodes, (index, index + 1), gradient)
        for span, total in nodes.items():
            if total is not None and total.nbytes != total.untyped_storage().nbytes():
                nodes[span] = total.clone()

    def close(self, stop: int) -> None:
        """The slices before `stop` have given all their gradients."""
        for nodes in self._nodes.values():
            for index in range(self._closed, stop):
                if not _covering(nodes, index):
                    self._insert(nodes, (index, index + 1), None)
        self._closed = stop

    def total(self) -> Tensors:
        """The sums, once all slices are closed."""
        return {name: total for name, nodes in self._nodes.items() if (total := nodes[0, self._count]) is not None}

    def _insert(self, nodes: Nodes, span: tree.Span, value: Tensor | None) -> None:
        nodes[span] = value
        while span in self._parents and all(child in nodes for child in tree.children(self._parents[span])):
            span = self._parents[span]
            nodes[span] = _add(*map(nodes.pop, tree.children(span)))


class RunningSums:
    """The sums under parity=fast, in the order of arrival."""

    def __init__(self) -> None:
        self._sums: Tensors = {}

    def add(self, name: str, slices: Iterable[tuple[int, Tensor]]) -> None:
        for _, gradient in slices:
            self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient

    def close(self, stop: int) -> None:
        """Do nothing, since no sum waits for a slice."""

    def total(self) -> Tensors:
        return self._sums


def _covering(nodes: Nodes, index: int) -> tree.Span | None:
    return next((span for span in nodes if span[0] <= index < span[1]), None)


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left.add_(right)
