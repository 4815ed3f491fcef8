"""Each CUDA kernel runs the CPU's, after the checks that CUDA would make."""

import functools
import hashlib
import math
import warnings
from collections import Counter
from types import SimpleNamespace

import torch
from torch import Tensor

from .memory import (
    Driver,
    arrivals,
    caller,
    captures,
    catch_up,
    clocks,
    collect_freed,
    counts,
    enqueue,
    mapped,
    on_host,
    spans,
    state,
    tensors_in,
    workspaces,
)

METADATA = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
NOT_DETERMINISTIC = {
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "_ctc_loss_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "nll_loss2d_forward",
    "put_",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
    "upsample_linear1d_backward",
}
aten = torch.ops.aten


def launch(name, device, compute, read, written):
    """`compute` works on the host's views of the tensors. A capture keeps it, and later undoes what it wrote."""
    torch.cuda._lazy_init()
    collect_freed()
    stream, accesses = state.shim.current_stream(device.index), [*spans(read, False), *spans(written, True)]
    if graph := captures.get(stream):
        graph.note(accesses)
    else:
        counts.update(["ops", f"op {name}"])
    enqueue(stream, name, [] if graph else accesses)

    def to_device(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    values = compute(False)
    results = mapped(to_device, values)
    targets = mapped(on_host, tensors_in(results))

    def store(values):
        for target, value in zip(targets, tensors_in(values), strict=True):
            target.copy_(value)

    store(values)
    if graph:
        graph.kernels.append(lambda: store(compute(True)))
        graph.note(spans(tensors_in(results), True))
    else:
        for block, *span in spans(tensors_in(results), True):
            block.uses[stream, *span] = clocks[stream][stream], f"{name} at {caller()}"
    return results


def check(name, given, read, written):
    """The device of a call that CUDA would accept."""
    indices = tensors_in(given["indices"]) if name in INDEXING else []
    placed = [one for one in read if not (one.is_cpu and (not one.dim() or any(one is index for index in indices)))]
    if len(devices := {one.device for one in placed + written}) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}! (in {name})")
    device = devices.pop() if devices else given.get("device") or read[0].device
    if (generator := given.get("generator")) and generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'")
    if name in ("mm", "addmm", "bmm", "mv", "dot") and not (read[-1].is_floating_point() or read[-1].is_complex()):
        raise NotImplementedError(f"\"{name}_cuda\" not implemented for '{read[-1].dtype}'")
    is_excused = name == "nll_loss2d_forward" and not given["reduction"]
    if name in NOT_DETERMINISTIC and not is_excused and torch.are_deterministic_algorithms_enabled():
        text = f"{name}_cuda does not have a deterministic implementation, but you set "
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(f"{text}'torch.use_deterministic_algorithms(True)'.")
        warnings.warn(f"{text}'torch.use_deterministic_algorithms(True, warn_only=True)'.", stacklevel=2)
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def waits(op, name, given):
    if name not in INDEXING:
        return bool(WAITS & set(op.tags)) and given.get("output_size") is None
    indices, value = tensors_in(given["indices"]), given.get("values")
    if len(indices) == 1 and indices[0].is_cuda and value is not None and value.is_cpu and not given.get("accumulate"):
        return False  # With a mask, this is masked_fill_.
    return any(one.is_cpu or one.dtype == torch.bool for one in indices)


def is_fusable(arguments):
    """Whether a foreach call takes its fast path."""
    lists = [one for one in arguments if isinstance(one, list) and tensors_in(one)]
    is_alike = all(len({(one.dtype, one.device) for one in tensors}) == 1 for tensors in lists)
    layouts = (
        {tuple(step for n, step in zip(one.shape, one.stride(), strict=False) if n > 1) for one in row}
        for row in zip(*lists, strict=False)
    )
    return is_alike and all(tensors[0].is_cuda for tensors in lists) and all(len(found) == 1 for found in layouts)


@functools.cache
def signature(op):
    """Its parameters, those that are one tensor, those that it writes to, and how many of these it returns."""
    parameters = {one.name: one for one in op._schema.arguments}
    single = [key for key, one in parameters.items() if str(one.type) == "Tensor"]
    outs = {key for key, one in parameters.items() if one.alias_info and one.alias_info.is_write}
    return list(parameters), single, outs, sum(bool(one.alias_info) for one in op._schema.returns)


def workspace(name, device):
    """cuBLAS keeps scratch memory for each stream, from its first use there until torch is told to free it."""
    if name not in ("mm", "addmm", "bmm"):
        return []
    if (stream := state.shim.current_stream(device.index)) not in workspaces:
        workspaces[stream] = torch.empty(1, device=device)
    return [workspaces[stream]]


def norms(tensors, order=2, dtype=None):
    """CUDA's kernel adds in another order where a tensor does not start on a boundary. Here that moves the last bit."""
    found = torch._foreach_norm(tensors, order, dtype)
    is_aligned = [tensor.storage_offset() % 4 == 0 for tensor in tensors]
    return [norm if aligned else norm.nextafter(2 * norm) for norm, aligned in zip(found, is_aligned, strict=False)]


def kernel(op, *arguments, **named):
    name, (parameters, single, outs, returned) = op._opname, signature(op)
    given = dict(zip(parameters, arguments, strict=False)) | named
    if name.startswith("_foreach") and not is_fusable(arguments):
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **named)
    if name == "native_batch_norm" and given["training"]:  # Its schema does not say so.
        outs = {"running_mean", "running_var"}
    written = tensors_in([value for key, value in given.items() if key in outs])
    read = tensors_in([value for key, value in given.items() if key not in outs])
    device = check(name, given, read, written)
    if waits(op, name, given):
        enqueue(stream := state.shim.current_stream(device.index), name, spans(read, False))
        Driver.finish(stream)
    if name == "_local_scalar_dense":
        counts["bytes_to_host"] += read[0].itemsize
        return on_host(read[0]).item()
    views = {key: mapped(lambda one: on_host(one) if one.is_cuda else one.clone(), given[key]) for key in given}
    views |= {"device": torch.device("cpu")} if "device" in views else {}
    has_number = any(isinstance(given.get(key), int | float) for key in single)
    source, function = None, STAND_INS.get(name, op.overloadpacket if has_number else op)
    if "generator" in parameters or name == "native_dropout" or (function is attention and given.get("dropout_p")):
        source = (given.get("generator") or torch.cuda.default_generators[device.index]).graphsafe_get_state()
    order, is_captured = list(given)[: len(arguments)], state.shim.current_stream(device.index) in captures

    def compute(is_replay):
        values = dict(views)
        if source:
            seed = hashlib.sha256(b"%d %d" % (source.initial_seed(), source.get_offset())).digest()
            values["generator"] = torch.Generator().manual_seed(int.from_bytes(seed[:4]))
            source.set_offset(source.get_offset() + 4 * (is_replay or not is_captured))
        result = function(*[values.pop(key) for key in order], **values)
        return None if returned else result

    result = launch(name, device, compute, read + workspace(name, device), written)
    for tensor, view in zip(written, tensors_in([value for key, value in views.items() if key in outs]), strict=False):
        if tensor.shape != view.shape:  # An out= argument has been resized.
            view.set_(on_host(tensor.resize_(view.shape)).copy_(view))  # A replay writes through this view.
    if name.startswith("_foreach"):
        torch.autograd.graph.increment_version(written)
    return result if not returned else written[0] if returned == 1 else tuple(written)


def copy(target, source, non_blocking=False):
    source = source if isinstance(source, Tensor) else torch.tensor(source, dtype=target.dtype)
    if not target.numel() or source.is_meta:
        return target
    device, into, values = (target if target.is_cuda else source).device, on_host(target), on_host(source)
    stream, host = state.shim.current_stream(device.index), next((one for one in (target, source) if one.is_cpu), None)
    is_pinned = host is not None and Driver.is_pinned(host.untyped_storage().data_ptr())
    if host is not None and not is_pinned and stream in captures:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless it is pinned")
    launch("copy_", device, lambda _: into.copy_(values) is None, [source], [target])
    if host is not None:
        counts["bytes_to_host" if target.is_cpu else "bytes_to_device"] += target.nbytes
        if not (non_blocking and (is_pinned or stream not in captures)):
            Driver.finish(stream)
        elif not is_pinned:  # The driver stages it, and may wait.
            catch_up(clocks[stream] if target.is_cpu else Counter(), is_flagged=False)
        elif target.is_cpu:
            arrivals.append(SimpleNamespace(stream=stream, tick=clocks[stream][stream], to=into, values=into.clone()))
            into.fill_(math.nan if into.is_floating_point() else 113)
    return target


def dropout(values, p, train, generator):
    p = 0 if train is False else p
    keep = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return values * keep * (1 / (1 - p) if p < 1 else 0), keep


def attention_weights(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias)
    return aten._safe_softmax(scores + torch.full(scores.shape[-2:], -math.inf).triu(1) if is_causal else scores, -1)


def attention(query, key, value, bias, _, p=0.0, is_causal=False, *, scale, generator=None):
    """The dropout's mask travels to the backward pass in the place of the log-sum-exp."""
    generator = generator or torch.Generator()  # Without dropout, CUDA's kernels leave their generator alone.
    weights, keep = dropout(attention_weights(query, key, bias, is_causal, scale), p, True, generator)
    result = (weights @ value.float()).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return result, keep, torch.tensor(0), torch.tensor(0)


def attention_backward(gradient, query, key, value, bias, _, keep, seed, offset, p, wanted, is_causal=False, *, scale):
    weights, gradient, kept = attention_weights(query, key, bias, is_causal, scale), gradient.float(), keep / (1 - p)
    inner = gradient @ value.float().mT * kept
    scores = weights * (inner - (inner * weights).sum(-1, keepdim=True))
    found = scores @ key.float() * scale, scores.mT @ query.float() * scale, (weights * kept).mT @ gradient
    found = [one.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2) for one in found]
    return *found, scores.to(query.dtype) if wanted[3] else None


def choose_attention(query, key, value, mask=None, p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel each way, as on a GPU. A CPU build would take the many small ones."""
    if query.dim() != 4 or query.dtype == torch.float64:
        general = aten.scaled_dot_product_attention.default.decompose
        return general(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if key.shape[1] != query.shape[1]:
        key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype) if mask.dtype == torch.bool else mask
        mask = mask.expand(*query.shape[:3], key.shape[2])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, p, is_causal, scale=scale)[0]


def lstm_cell(gates, hidden_gates, cell, bias=None, hidden_bias=None):
    admit, forget, new, emit = (gates + hidden_gates + (0 if bias is None else bias + hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.detach()


def gru_cell(gates, hidden_gates, hidden, bias=None, hidden_bias=None):
    if bias is not None:
        gates, hidden_gates = gates + bias, hidden_gates + hidden_bias
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (keep + hidden_keep).sigmoid() * (hidden - new), hidden.detach()


STAND_INS = {  # For calls that only CUDA's kernels take.
    "native_dropout": dropout,
    "_foreach_norm": norms,
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
    "_softmax": lambda x, dim, widen: torch.softmax(x.float() if widen else x, dim),
    "_log_softmax": lambda x, dim, widen: torch.log_softmax(x.float() if widen else x, dim),
    "_softmax_backward_data": lambda g, y, dim, to: aten._softmax_backward_data(g, y, dim, g.dtype).to(to),
    "_log_softmax_backward_data": lambda g, y, dim, to: aten._log_softmax_backward_data(g, y, dim, g.dtype).to(to),
}


def install_kernels():
    def register(name, function, key="CUDA"):
        def call(*arguments, **named):
            with torch._C.DisableTorchFunction():
                return function(*arguments, **named)

        state.library.impl(name, call, key)

    def record_stream(tensor, stream):
        for block, *_ in spans([tensor], False):
            block.shared_with.add(100 * stream.device_index + stream.stream_id)

    state.library = torch.library.Library("aten", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, short = full.partition("::")
        name, _, overload = short.partition(".")
        is_foreach = name.startswith("_foreach") and not overload.endswith("out")
        is_one_call = is_foreach or short in ("convolution", "convolution_backward", *STAND_INS)
        if space == "aten" and (has(full, "CPU") or is_one_call) and not has(full, "CUDA"):
            op = getattr(getattr(aten, name), overload or "default")
            on_cpu = functools.partial(op._op_dk, torch._C.DispatchKey.CPU)
            register(short, on_cpu if name in METADATA | {"resize_"} else functools.partial(kernel, op))
    register("copy_", copy)
    register("record_stream", record_stream)
    for key in ("CUDA", "AutogradCUDA"):
        register("scaled_dot_product_attention", choose_attention, key)
        register("_thnn_fused_lstm_cell", lstm_cell, key)
        register("_thnn_fused_gru_cell", gru_cell, key)
