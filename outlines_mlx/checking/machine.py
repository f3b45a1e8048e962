"""What a report must say of the machine and the model, for anyone to make sense of its figures."""

import dataclasses
import platform
from importlib.metadata import version

import mlx.core as mx
from mlx_lm.utils import get_total_parameters

from .. import __version__
from ..engine import device
from ..engine.kv.caches import arrays_in
from ..model import Model


def describe(model: Model) -> dict[str, str]:
    chip = mx.device_info(mx.default_device()).get("device_name") or platform.machine()
    macos = platform.mac_ver()[0]
    dtypes = {str(array.dtype).rpartition(".")[2] for array in arrays_in(model.model.parameters())}
    bits = {f"{part.bits} bits" for part in model.model.modules() if hasattr(part, "bits")}
    weights = ", ".join([*sorted(bits), *sorted(name for name in dtypes if "float" in name)])
    if kv_bits := model._engine.profile.empty_cache.kv_bits:
        weights += f", a KV cache of {kv_bits} bits"
    architecture = type(model.model).__module__.rpartition(".")[2]
    off = [name for name, is_on in dataclasses.asdict(model.fast_paths).items() if not is_on]
    libraries = [f"outlines-mlx {__version__}", *(f"{x} {version(x)}" for x in ("mlx", "mlx-lm"))]
    return {
        "network": f"{architecture}, {get_total_parameters(model.model):,} parameters, {weights}",
        "backend": device.backend_name(),
        "device": f"{chip}, {device.memory() / 2**30:.0f} GiB for MLX",
        "system": f"macOS {macos}" if macos else platform.system(),
        "versions": ", ".join([*libraries, f"Python {platform.python_version()}"]),
        "fast_paths_off": ", ".join(off) or "none",
    }
