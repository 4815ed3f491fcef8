"""Replaying slices from CUDA graphs. A slice that no graph serves runs eagerly, and either way it has the same bits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner import tree
from runner.contracts import Config
from runner.engine.data.loader import Work
from runner.engine.device.capture import Capture, Uncapturable
from runner.engine.device.determinism import is_strict, strictly
from runner.engine.device.digests import digest, first_difference
from runner.engine.device.randomness import drawn_on_the_host
from runner.engine.device.transfer import clones, copy_all, for_each_dtype, map_tensors, tensors_in
from runner.engine.graphs import cuda, policy
from runner.engine.graphs.cuda import NO_GRAPHS
from runner.engine.graphs.graph import Batch, Graph, Lane, capturable_pass
from runner.engine.graphs.static import graph_mark
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import Computed, Executor, Pass, SliceRunner, Tensors
from runner.errors import Restart
from runner.internals.cuda import on_freeing_cublas_workspaces
from runner.internals.torch import add_each, gradient_hooks
from runner.runtime.process import Process


class GraphExecutor(Executor):
    uses_graphs = True

    def __init__(self, slice_runner: SliceRunner, process: Process, settings: Config, has_hooks: bool) -> None:
        self._slice_runner, self._process, self._settings, self._has_hooks = slice_runner, process, settings, has_hooks
        self._device = slice_runner.precision.device
        self._multiplier, self._multiplier_value = torch.zeros((), dtype=torch.float64, device=self._device), 0.0
        self._shapes, self._recaptures = policy.Shapes(), policy.Recaptures()
        self._is_eager = False
        self._lanes: list[Lane] = []
        self._state: Snapshot
        """What the graphs were captured with."""
        self._due: dict[Any, int] = {}
        """The shapes to capture after this step, each with a slice that has it."""
        self._replayed: int | None = None
        """A slice of this step that was replayed."""
        self._unproven: set[int] = set()
        """The numbers of the graphs that no audit has seen."""
        self._steps = 0
        """Those replayed since the lanes were made."""
        self._has_trained_on_replays = self._lost_workspaces = False
        self._unaudited: tuple[Work, int] | None = None
        """The last slice that was replayed, unless its step was audited."""
        on_freeing_cublas_workspaces(partial(setattr, self, "_lost_workspaces", True))

    def compute(self, slice_runner: SliceRunner, work: Work, held: range) -> Computed:
        if not self._is_eager:
            try:
                if not is_strict():
                    raise Uncapturable(cuda.NOT_DETERMINISTIC)
                if slice_runner.mutations.names:
                    raise Uncapturable(f"the step writes to the parameter {slice_runner.mutations.names[0]}")
                self._drop_if_changed()
                return self._compute_in_rounds(work, held)
            except Uncapturable as obstacle:
                self._run_eagerly(str(obstacle))
        return super().compute(slice_runner, work, held)

    def audit(self) -> None:
        if self._unaudited is None or self._lost_workspaces or self._state.changes():
            return
        (work, index), self._unaudited = self._unaudited, None
        with dry_run(self._slice_runner):
            strictly(lambda: self._run_round(work, range(index, index + 1), audited=True))

    def give_up_memory(self) -> None:
        if streams := len(self._lanes):
            fewer = {"concurrent_slices": streams // 2} if streams > 1 else NO_GRAPHS
            raise Restart(f"The GPU ran out of memory with {streams} slices at once.", fewer)

    def _compute_in_rounds(self, work: Work, held: range) -> Computed:
        """Run the slices in rounds of one per lane. After each round, add the gradients as far as the tree allows."""
        count, width = len(work.slices), max(1, len(self._lanes))
        self._steps += bool(self._lanes)
        audited = policy.is_audit_due(self._steps, self._has_hooks, work.ends_epoch)
        self._due, self._replayed = {}, None
        sums: dict[tree.Span, Tensors] = {}
        passes: dict[int, Pass] = {}
        for start in range(held.start, held.stop, width):
            indices = range(start, min(start + width, held.stop))
            found = self._run_round(work, indices, audited and self._replayed is None)
            sums |= {(index, index + 1): found[index].gradients if index in found else {} for index in indices}
            sums = _sum_by_level(sums, count, tree.subtrees(range(held.start, indices.stop), count))
            sums, rest = self._owned(sums, {index: one._replace(gradients={}) for index, one in found.items()})
            passes |= rest
            del found
        for index in self._due.values():
            self._capture(work, index, len(held))
        if self._replayed is not None:
            self._has_trained_on_replays = True
            self._unaudited = (work, self._replayed) if self._lanes and not audited else None
        return sums, passes

    def _run_round(self, work: Work, indices: range, audited: bool) -> dict[int, Pass]:
        slice_runner = self._slice_runner
        batches = {index: self._batch(work, index) for index in indices if len(work.slices[index])}
        graphs = {
            index: graph
            for (index, batch), lane in zip(batches.items(), self._lanes, strict=False)
            if (graph := lane.graph_for(batch))
        }
        if graphs:
            if (multiplier := slice_runner.loss_multiplier(work.rows)) != self._multiplier_value:
                self._multiplier, self._multiplier_value = self._multiplier.fill_(multiplier), multiplier
            targets = [tensor for graph in graphs.values() for tensor in graph.inputs.tensors]
            copy_all(targets, [tensor for index in graphs for tensor in batches[index].tensors])
        for index, graph in graphs.items():
            graph.replay(slice_runner.slice_seed(work, index))
        found = {index: graph.result() for index, graph in graphs.items()}
        # Eager slices write to the buffers that the graphs read, so they come after.
        sampled = list(graphs)[work.number % len(graphs)] if graphs else None
        for index, batch in batches.items():
            if index not in graphs:
                found[index] = self._run_and_watch(work, index, batch)
            elif graphs[index].number in self._unproven or (audited and index == sampled):
                self._compare(work, index, found[index], slice_runner.run_slice(work, index, batch.content))
                self._unproven.discard(graphs[index].number)
        self._replayed = self._replayed if sampled is None else sampled
        return found

    def _batch(self, work: Work, index: int) -> Batch:
        return Batch(self._slice_runner.fetch(work, index), len(work.slices[index]))

    def _run_and_watch(self, work: Work, index: int, batch: Batch) -> Pass:
        """Run a slice eagerly. If its shape is due for capture, check that it changes no Python state."""
        slice_runner, captured = self._slice_runner, len(self._due) + (self._lanes[0].count if self._lanes else 0)
        if self._is_eager or batch.shape in self._due or not self._shapes.is_due(batch.shape, work.number, captured):
            return slice_runner.run_slice(work, index, batch.content)
        # By value, so that a write in place counts.
        before = Snapshot(slice_runner.learner.roots(), self._by_value(), slice_runner.learner.untracked)
        result = slice_runner.run_slice(work, index, batch.content)
        if source := drawn_on_the_host(slice_runner.slice_seed(work, index), self._device):
            self._run_eagerly(f"the step draws from {source}")
        elif changed := before.changes():
            self._run_eagerly(f"the step changes {changed[0]}")
        self._due[batch.shape] = index
        return result

    def _capture(self, work: Work, index: int, held: int) -> None:
        """Capture a graph for this slice's shape. The step's slices have already run, and keep their results."""
        if self._is_eager:
            return
        batch, is_first = self._batch(work, index), not self._lanes
        # From here on, the supervisor attributes a failure to CUDA graphs.
        self._process.emit("uses_graphs", value=True)
        try:
            if name := cuda.kept_in_autograd(self._slice_runner.parameters):
                raise Uncapturable(f"a tensor made from {name.removeprefix('model.')} is kept without detach()")
            first = Lane(cuda.Stream(self._device)) if is_first else self._lanes[0]
            self._dry_run(first, batch, watches_copies=True)
            memory = cuda.measure_memory(self._process, self._device, partial(self._dry_run, first, batch))
            if is_first:
                self._make_lanes(first, batch, held, memory)
        except Uncapturable as obstacle:
            return self._run_eagerly(str(obstacle))
        for lane in self._lanes:
            self._process.at("capturing a graph")
            graph = Graph(self._slice_runner, lane, batch, self._multiplier)
            lane.graphs[batch.shape].append(graph)
        self._unproven.add(graph.number)
        if is_first and self._process.member.rank == 0:
            self._process.emit("graphs", streams=len(self._lanes))

    def _make_lanes(self, first: Lane, batch: Batch, held: int, memory: policy.Memory) -> None:
        streams, wanted = policy.concurrency(held, memory), self._settings["concurrent_slices"]
        if wanted != "auto":
            streams = min(wanted, held)
        elif self._settings["graphs"] is True:
            streams = max(1, streams)
        if not streams:
            raise Uncapturable(memory.shortage())
        self._lanes = [first, *(Lane(cuda.Stream(self._device)) for _ in range(streams - 1))]
        for lane in self._lanes[1:]:  # cuBLAS makes a workspace for each stream.
            self._dry_run(lane, batch)
        self._state, self._steps, self._lost_workspaces = self._snapshot(), 0, False

    def _dry_run(self, lane: Lane, batch: Batch, watches_copies: bool = False) -> None:
        self._process.at("preparing a graph")
        with cuda.trying(self._device):
            copy = batch.copy()
            compute = partial(capturable_pass, self._slice_runner, copy, self._multiplier, Capture(copy.tensors))
            lane.stream.dry_run(compute, watches_copies)

    def _compare(self, work: Work, index: int, replayed: Pass, eager: Pass) -> None:
        span = (index, index + 1)
        ours, theirs = (
            vars(self._slice_runner.start_reading(work, {span: one.gradients}, {index: one})()[span])
            for one in (replayed, eager)
        )
        if difference := first_difference(ours, theirs):
            reason = f"a graph gave different bits than the eager slice, first in {difference}"
            if self._has_trained_on_replays:
                raise Restart(f"At step {self._process.step} {reason}.", NO_GRAPHS)
            raise Uncapturable(reason)

    def _drop_if_changed(self) -> None:
        if not self._lanes:
            return
        earlier, self._state = self._state, self._state.again()
        if changed := earlier.changes(self._state) or (["cuBLAS's workspace"] if self._lost_workspaces else []):
            self._drop()
            if not self._recaptures.is_worthwhile(self._steps):
                raise Uncapturable(f"{changed[0]} keeps changing between steps")

    def _by_value(self) -> Any:
        """A `Snapshot` mark that hashes tensors, except the model's own, which are watched elsewhere."""
        own = set(map(id, [*self._slice_runner.parameters.values(), *self._slice_runner.buffers.current().values()]))
        return lambda value: None if id(value) in own else digest(value)

    def _snapshot(self) -> Snapshot:
        def mark(value: Any) -> Any:
            trained = (value.requires_grad, gradient_hooks(value)) if isinstance(value, Tensor) else None
            return graph_mark(self._device, value), trained

        return Snapshot(self._slice_runner.learner.roots(), mark, self._slice_runner.learner.untracked)

    def _owned(self, sums: dict[tree.Span, Tensors], passes: dict[int, Pass]) -> Computed:
        """Copy the result tensors that the next replay would overwrite."""
        if not self._lanes:
            return sums, passes
        tensors = tensors_in(passes) + [
            tensor
            for gradients in sums.values()
            for name, tensor in gradients.items()
            if any(lane.gradients.get(name) is tensor for lane in self._lanes)
        ]
        copies = dict(zip(map(id, tensors), clones(tensors), strict=True))
        return map_tensors(lambda tensor: copies.get(id(tensor), tensor), (sums, passes))

    def _run_eagerly(self, reason: str) -> None:
        self._is_eager = True
        self._drop()
        self._process.emit("graphs", streams=0, reason=reason)
        if not self._has_trained_on_replays:
            self._process.emit("uses_graphs", value=False)

    def _drop(self) -> None:
        with cuda.dropping_graphs(self._device):
            for lane in self._lanes:
                lane.graphs.clear()
            self._lanes, self._unproven, self._unaudited = [], set(), None


def _sum_by_level(
    parts: Mapping[tree.Span, Tensors], count: int, nodes: Sequence[tree.Span]
) -> dict[tree.Span, Tensors]:
    """The sums of these nodes of the tree, in place, with one launch for all the additions of a level."""
    levels: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(left: tuple[Tensors, int], right: tuple[Tensors, int]) -> tuple[Tensors, int]:
        level = max(left[1], right[1]) + 1
        levels[level] += [(left[0][name], tensor) for name, tensor in right[0].items() if name in left[0]]
        return right[0] | left[0], level

    leaves = {span: (tensors, 0) for span, tensors in parts.items()}
    sums = {node: tree.finish(leaves, count, add, node)[0] for node in nodes}
    for _, pairs in sorted(levels.items()):
        for_each_dtype(add_each, [left for left, _ in pairs], [right for _, right in pairs])
    return sums
