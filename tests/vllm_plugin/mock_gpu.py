"""A platform on which vLLM's GPU code runs on a CPU: its model runner, its Triton kernels in the
interpreter, and CUDA graphs as recordings. `select` turns it on.
"""

import contextlib
import os
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays ops and kernels on the same memory, and no Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.__name__.split(".")[0] not in ("item", "_local_scalar_dense", "nonzero"), op
        return self.record(op, *args, **kwargs or {})

    def record(self, function, /, *args, **kwargs):
        with _disable_current_modes():
            self.calls.append((function, args, kwargs, result := function(*args, **kwargs)))
        return result

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            fresh = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(result), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    @contextlib.contextmanager
    def capture(self, *args, **kwargs):
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run
        InterpretedFunction.run = lambda *args, **kwargs: self.record(run, *args, **kwargs)
        try:
            with self:
                yield
        finally:
            InterpretedFunction.run = run


def select(folder, patch):
    """Before vLLM is imported: for this process and its children, by an entry point in `folder`."""
    (info := folder / "mock_gpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mock_gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nmock = {__name__}:platform\n")
    patch.syspath_prepend(folder)
    patch.setenv(
        "PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[2]}", prepend=os.pathsep
    )
    patch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that vLLM keeps Triton, though it has no driver


def platform():
    return f"{__name__}.Platform"


def _platform():
    from vllm.platforms.cpu import CpuPlatform

    def answering(value):
        return classmethod(lambda *args, **kwargs: value)

    class Platform(CpuPlatform):
        import_kernels = register_triton_kernel_overrides = answering(None)
        update_block_size_for_backend = answering(None)
        get_global_graph_pool = graph_pool_handle = answering((0, 0))
        support_static_graph_mode = answering(True)
        get_attn_backend_cls = answering(
            "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        )

        @classmethod
        def opaque_attention_op(cls):
            """As on a GPU, unless a recording must see the kernels within."""
            from vllm.config import get_current_vllm_config

            return get_current_vllm_config().model_config.enforce_eager

        @classmethod
        def apply_config_platform_defaults(cls, config):
            from vllm.config import CompilationMode, CUDAGraphMode

            compilation = config.compilation_config
            compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY

        @classmethod
        def check_and_update_config(cls, config):
            config.parallel_config.worker_cls = f"{__name__}.Worker"
            config.cache_config.block_size = 16
            config.cache_config.kv_cache_memory_bytes = 1 << 26
            config.kernel_config.enable_jit_warmup = False

    return Platform


def _rms_norm(out, x, gain, eps):
    """Gains [layers, D] go with the first axis."""
    gain = gain.view(len(gain), *[1] * (x.ndim - 2), -1) if gain.ndim == 2 else gain
    out.copy_(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps) * gain)


def _rotary_embedding(positions, x, key, head_size, cos_sin, is_neox):
    assert key is None
    assert is_neox
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    a, b = x.view(len(x), -1, head_size).chunk(2, -1)
    x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1).view(x.shape))


def _worker():
    from vllm.v1.worker.cpu_worker import CPUWorker  # which stands in for streams and events
    from vllm.v1.worker.workspace import init_workspace_manager

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.rms_norm, torch.ops._C.rotary_embedding = _rms_norm, _rotary_embedding
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.capture

    class Worker(CPUWorker):
        def compile_or_warm_up_model(self):
            init_workspace_manager(self.device, 1, 2)
            self.model_runner.profile_run()
            self.model_runner.capture_model()
            return super().compile_or_warm_up_model()

    return Worker


def __getattr__(name):
    """vLLM looks for platforms while it is being imported, so the classes are made on demand."""
    if name not in (makers := {"Platform": _platform, "Worker": _worker}):
        raise AttributeError(name)
    return globals().setdefault(name, makers[name]())
