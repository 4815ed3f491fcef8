"""The reduction tree's sum across replicas. It is elementwise, so buckets and segments change no bit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from runner import tree
from runner.engine import SliceRunner, Tensors

from ..group import Group
from .buckets import Bucket, Flat, in_buckets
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
        """Sum over all replicas, consuming the partial sums `ours`. The result is valid until the next sum."""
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


class EarlySum(OrderedSum):
    """Reduces buckets speculatively during the backward pass.

    A step calls `following` and `total`, sends its `outdated` to all replicas, and calls `repeat` with their union.
    """

    def __init__(self, group: Group, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(group, parameters)
        self._parameters, self._rank = parameters, group.rank
        self.outdated: list[int] = []
        self._started = 0
        is_local = all(parameter.device == group.device for parameter in parameters.values())
        self._max_early = len(self._buckets) - 1 if is_local else 0
        """The last bucket has nothing to overlap with, and a copy to the host would stall the backward pass."""
        self._reached: set[str] = set()
        """The parameters that this step's last slice has given a gradient so far."""
        self._expected: set[str] = set()
        """Those of earlier steps. No bucket waits for a parameter that has never been used."""

    @contextmanager
    def following(self, slice_runner: SliceRunner, spans: Spans) -> Iterator[None]:
        """Reduce buckets while the block computes the step's slices. With CUDA graphs, all is left to `total`."""
        self._started, self._reached = 0, set()
        with ExitStack() as stack:
            stack.enter_context(self._abandoned_on_failure())
            if self._max_early > 0:
                stack.callback(setattr, slice_runner, "around_last_slice", slice_runner.around_last_slice)
                slice_runner.around_last_slice = partial(self._around_last_slice, spans)
            yield

    def total(self, ours: Sequence[Tensors], spans: Spans) -> Tensors:
        corrected: dict[int, Flat] = {}
        with self._abandoned_on_failure():
            self._start(self._buckets[self._started :], ours, spans)
            for number, bucket in enumerate(self._buckets[: self._started]):
                final = Flat(bucket)
                final.pack(ours[-1])
                if not final.has_same_bits(bucket.partial_sum(len(ours) - 1)):
                    corrected[number] = final
            self._transport.finish()
        for number, final in corrected.items():
            bucket = self._buckets[number]
            bucket.partial_sum(len(ours) - 1).values.copy_(final.values)
            # A parameter's first use, or a NaN of another sign, will not come at every step. Anything else may.
            if (self._reached - self._expected).isdisjoint(bucket.places) and not final.values.isnan().any():
                self._max_early = min(self._max_early, number)
        self._expected |= self._reached
        self.outdated = list(corrected)
        return self._totals()

    def repeat(self, numbers: Sequence[int], spans: Spans) -> None:
        """Sum these buckets again, into the tensors that `total` returned."""
        if numbers:
            with self._abandoned_on_failure():
                for number in numbers:
                    self._transport.start(self._buckets[number], spans)
                self._transport.finish()

    @contextmanager
    def _around_last_slice(self, spans: Spans, earlier: Mapping[tree.Span, Tensors]) -> Iterator[None]:
        awaited = [self._expected.intersection(bucket.places) for bucket in self._buckets]

        def on_gradient(name: str, _: Tensor) -> None:
            self._reached.add(name)
            while self._expected and self._started < self._max_early and awaited[self._started] <= self._reached:
                self._start_early(self._buckets[self._started], earlier, spans)
                self._started += 1

        with ExitStack() as hooks:
            for name, parameter in self._parameters.items():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(on_gradient, name)))
            yield

    def _start_early(self, bucket: Bucket, earlier: Mapping[tree.Span, Tensors], spans: Spans) -> None:
        *finished, _ = spans[self._rank]
        for number, node in enumerate(finished):
            bucket.partial_sum(number).pack(earlier[node])
        gradients = {name: self._parameters[name].grad for name in bucket.places}
        last = bucket.partial_sum(len(finished))
        last.pack({name: gradient.to_dense() for name, gradient in gradients.items() if gradient is not None})
        # From the last slice up to its node, the tree adds one left sibling at each level.
        for node in sorted(earlier.keys() - finished, reverse=True):
            last.add(earlier[node])
        self._transport.start(bucket, spans, is_early=True)
