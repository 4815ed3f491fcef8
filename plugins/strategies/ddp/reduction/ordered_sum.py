"""The tree's sum across replicas. It adds element by element, so buckets and segments change no bit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from runner.engine import Tensors

from ..group import Group
from .buckets import Bucket, in_buckets
from .collective_transport import CollectiveTransport
from .mesh_transport import MeshTransport
from .routes import MAX_PLANNED_REPLICAS, Spans


class OrderedSum:
    """Sums named tensors. Every replica starts the same buckets in the same order, each when it is ready to."""

    def __init__(self, group: Group, like: Mapping[str, Tensor]) -> None:
        self.names = list(like)
        # Among a few replicas the mesh serves any size, since it has fewer copies and lighter routes than Gloo.
        mesh = group.mesh_for(0 if group.size <= MAX_PLANNED_REPLICAS else sum(one.nbytes for one in like.values()))
        self._transport = MeshTransport(group, mesh) if mesh else CollectiveTransport(group)
        self._buckets = in_buckets(like, self._transport.bucket_bytes, group.device, group.size)

    def total(self, ours: Sequence[Tensors], spans: Spans) -> Tensors:
        """`ours` holds this replica's partial sums, which are taken out. The result is valid until the next sum."""
        with self._abandoned_on_failure():
            self._start(self._buckets, ours, spans)
            self._transport.finish()
        return self._totals()

    def _start(self, buckets: Sequence[Bucket], ours: Sequence[Tensors], spans: Spans) -> None:
        for bucket in buckets:
            for number, tensors in enumerate(ours):
                bucket.partial_sum(number).pack({name: tensors.pop(name) for name in bucket.places if name in tensors})
            self._transport.start(bucket, spans)

    def _totals(self) -> Tensors:
        return {name: view for bucket in self._buckets for name, view in bucket.total.views.items()}

    @contextmanager
    def _abandoned_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._transport.abandon()
            raise
