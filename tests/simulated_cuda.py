"""CUDA simulation on the meta device: autocast, host synchronization and kernel restrictions."""

from collections import Counter
from contextlib import ContextDecorator, ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

# From ATen's autocast_mode.h, by their Python names.
LOW_PRECISION_OPS = {
    "conv2d",
    "conv_transpose2d",
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "baddbmm",
}
LOW_PRECISION_OPS |= {"addmm", "einsum", "prelu", "scaled_dot_product_attention"}
FLOAT32_OPS = {"exp", "expm1", "log", "log1p", "reciprocal", "rsqrt", "pow", "__pow__", "softplus"}
FLOAT32_OPS |= {"layer_norm", "group_norm", "logsumexp", "interpolate", "cross_entropy", "norm"}
FLOAT32_OPS |= {
    "binary_cross_entropy_with_logits",
    "softmax",
    "log_softmax",
    "cumsum",
    "sum",
    "prod",
}
PROMOTE_OPS = {"addcdiv", "addcmul", "dot", "index_put", "scatter_add", "tensordot"}

SAME_DTYPE_OPS = {
    "convolution",
    "convolution_backward",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "lerp",
    "dot",
}
SAME_DTYPE_OPS |= {"scatter_add", "index_put"}
HOST_SYNC_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_linalg_check_errors", "equal"}
HOST_SYNC_OPS |= {"bincount", "_unique2"}
HALF_DTYPES = (torch.float16, torch.bfloat16)


def allocate_per_channel(x, count):
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))


# Stubs for CUDA-only kernels.
KERNEL_STUBS = {
    "batch_norm_stats": lambda x, *_: allocate_per_channel(x, 2),
    "batch_norm_gather_stats_with_counts": lambda x, *_: allocate_per_channel(x, 2),
    "batch_norm_elemt": lambda x, *_: torch.empty_like(x),
    "batch_norm_backward_reduce": lambda x, *_: allocate_per_channel(x, 4),
    "batch_norm_backward_elemt": lambda x, *_: torch.empty_like(x),
    **dict.fromkeys(["_fused_sgd", "_fused_adamw"], lambda *_, **__: None),
    "_amp_foreach_non_finite_check_and_unscale": lambda *_: None,
    "_amp_update_scale": lambda scale, *_: scale,
}


class AutocastMode(TorchFunctionMode):
    def __init__(self, log):
        super().__init__()
        self.log = log
        self.dtype = None
        self.weight_cache = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "tolist" and args[0].is_meta:
            self.log.syncs[name] += 1
            return [0.0] * len(args[0])
        is_upload = name == "tensor" and str(kwargs.get("device")) == "meta"
        if is_upload or (name == "new_tensor" and args[0].is_meta):
            self.log.syncs[name] += 1
        if (
            self.dtype
            and name in LOW_PRECISION_OPS | FLOAT32_OPS | PROMOTE_OPS
            and "dtype" not in kwargs
        ):
            has_float32 = any(getattr(x, "dtype", None) == torch.float32 for x in args)
            to_float32 = name in FLOAT32_OPS or (name in PROMOTE_OPS and has_float32)
            args = tree_map_only(torch.Tensor, lambda x: self.cast(x, to_float32), args)
        return function(*args, **kwargs)

    def cast(self, x, to_float32):
        if x.dtype not in (*HALF_DTYPES, torch.float32):
            return x
        if to_float32 or not (x.is_leaf and x.requires_grad):
            return x.to(torch.float32 if to_float32 else self.dtype)
        if x not in self.weight_cache:
            self.weight_cache[x] = x.to(self.dtype)
        return self.weight_cache[x]


class OperationLog(TorchDispatchMode):
    """Counts kernel launches and host synchronizations, and collects errors."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self.syncs = Counter()
        self.errors = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__.rstrip("_"), kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors)
        target = kwargs.get("device")
        if name == "_to_copy" and target not in (None, args[0].device):
            self.syncs["copy"] += not kwargs.get("non_blocking")
        elif on_device and any(x.is_cpu and x.ndim for x in tensors):
            self.errors.add(f"{name} mixes devices")
        launches_no_kernel = (
            operation.is_view or "empty" in name or name in ("_unsafe_view", "detach")
        )
        if (on_device or str(target) == "meta") and not launches_no_kernel:
            self.operations[name] += 1
        if on_device:
            self.check_operation(name, args, tensors)
        if on_device and name == "_local_scalar_dense":
            return 0.0
        return KERNEL_STUBS.get(name, operation)(*args, **kwargs)

    def check_operation(self, name, args, tensors):
        self.syncs[name] += name in HOST_SYNC_OPS
        if name in SAME_DTYPE_OPS and len({x.dtype for x in tensors if x.is_floating_point()}) > 1:
            self.errors.add(f"{name} mixes types")
        if name == "avg_pool2d_backward" and any(args[4]):
            self.errors.add("the gradient of a padded average pool is misplaced")
        if name == "upsample_bilinear2d_backward" and args[0].dtype in HALF_DTYPES:
            self.errors.add("a resize's gradient is summed in 16 bits")
        if name == "batch_norm_update_stats":
            self.errors.add("batch norm uses the CPU-only code path")


@contextmanager
def simulate_cuda(world_size=1):
    """Make `torch.autocast` follow CUDA's casting rules, and yield the `OperationLog`."""
    log = OperationLog()
    mode = AutocastMode(log)

    class AutocastContext(ContextDecorator):
        def __init__(self, device_type, dtype=None, enabled=True):
            self.dtype = dtype if enabled else None

        def __enter__(self):
            self.outer_dtype = mode.dtype
            mode.dtype = self.dtype

        def __exit__(self, *_):
            mode.dtype = self.outer_dtype

    def run_checkpointed(module, *inputs, **options):
        def run_module(*inputs, dtype=mode.dtype):  # the backward pass runs outside the mode
            with AutocastContext("meta", dtype), mode, patch.object(mode, "weight_cache", {}):
                return module(*inputs)

        return checkpoint(run_module, *inputs, **options)

    def count_collective(*_, **__):
        log.operations["collective"] += 1

    replacements = {
        "torch.autocast": AutocastContext,
        "afa_d2.modeling.acceleration.activation_checkpointing.checkpoint": run_checkpointed,
        "afa_d2.engine.train_step.DistributedDataParallel": lambda model, **_: model,
        "torch.distributed.is_initialized": lambda: world_size > 1,
        "torch.distributed.get_world_size": lambda *_: world_size,
        "torch.distributed.get_rank": lambda *_: 0,
        "torch.distributed.all_reduce": count_collective,
        "torch.distributed.all_gather_into_tensor": count_collective,
        "torch.optim.sgd._device_dtype_check_for_fused": lambda *_: None,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            module, _, attribute = name.rpartition(".")
            stack.enter_context(patch.object(import_module(module), attribute, replacement))
        with mode, log:
            yield log
