"""Checking that all replicas still hold, and train, the same weights."""

from collections import Counter

from runner.engine.device.determinism import is_repeatable
from runner.engine.device.digests import digest
from runner.engine.trainer.strategy import SlicedStrategy
from runner.errors import RunError
from runner.internals.torch import is_sharded

EVERY_N_STEPS = 100


def compare_replicas(strategy: SlicedStrategy, step: int) -> None:
    if strategy.world_size == 1:
        return
    strategy.process.at("comparing weights")
    state = strategy.experiment.learner.model.state_dict()
    ours = {name: digest(value) for name, value in state.items() if not is_sharded(value)}
    hashes = strategy.gather(digest(ours))
    if len(set(hashes)) == 1:
        return
    if step and strategy.experiment.runs_whole_step and not is_repeatable(strategy.root_device):
        # Each replica computes what is not sliced for itself, and such kernels round differently each time.
        strategy.experiment.learner.model.load_state_dict(strategy.broadcast(dict(state)))
        return
    tensors = strategy.gather(ours)
    ((common, _),) = Counter(hashes).most_common(1)
    odd, usual = next(rank for rank, one in enumerate(hashes) if one != common), hashes.index(common)
    name = next(
        name for name in {**tensors[usual], **tensors[odd]} if tensors[odd].get(name) != tensors[usual].get(name)
    )
    if step == 0:
        moment, causes = "at the start", "a model that draws on its rank, the time or an unseeded generator"
    else:
        moment = f"after step {step}"
        causes = "code that changes weights on one replica, different processors, or faulty hardware"
    raise RunError(
        f"The weights of replica {odd} differ from those of replica {usual} {moment}, first in the tensor {name}.\n"
        f"Look for {causes}. No checkpoint holds these weights."
    )


def compare_frozen(strategy: SlicedStrategy) -> None:
    """Raise if replicas have frozen different parameters, since they would then misread each other's gradients."""
    ours = sorted(name for name, weight in strategy.slice_runner.parameters.items() if not weight.requires_grad)
    if len(set(strategy.exchange(digest(ours)))) == 1:
        return
    frozen = strategy.gather(ours)
    name = min(set().union(*frozen) - set(ours).intersection(*frozen))
    is_frozen = [name in names for names in frozen]
    raise RunError(
        f"At step {strategy.process.step}, {name.removeprefix('model.')} is frozen on replica {is_frozen.index(True)} "
        f"and not on replica {is_frozen.index(False)}.\nSet requires_grad in the same way on every replica."
    )
