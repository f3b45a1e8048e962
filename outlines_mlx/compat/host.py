"""The process and its machine: what they need before MLX is imported, and their memory."""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
import resource
import sys
from types import ModuleType

_OPT_OUT = "OUTLINES_MLX_NO_OPENBLAS"
_blas_advice: str | None = None


def preload_openblas() -> None:
    """On Linux, let the system's OpenBLAS take the place of the slow BLAS inside MLX's wheel."""
    global _blas_advice
    if sys.platform != "linux" or os.environ.get(_OPT_OUT, "0") not in ("", "0"):
        return
    if "mlx.core" in sys.modules:
        if not hasattr(ctypes.CDLL(None), "openblas_get_config"):
            _blas_advice = "import outlines_mlx before mlx and mlx_lm, with OpenBLAS installed"
        return
    try:
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        _blas_advice = "install OpenBLAS (Debian, Ubuntu: apt install libopenblas0-pthread)"


@functools.cache
def advise_on_blas() -> None:
    """Say, once, how to get the speed that `preload_openblas` could not provide."""
    if _blas_advice:
        logging.getLogger("outlines_mlx").warning(
            "outlines_mlx: for up to 20 times the speed on this CPU, %s.", _blas_advice
        )


def quieten_transformers() -> None:
    """Spare users its notice that PyTorch is missing. mlx-lm does the same, but after Outlines."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def keep_float32_exact() -> None:
    """On M5 and CUDA, MLX would multiply float32 matrices as TF32, with three digits.

    It reads this when it first multiplies, so it may be imported already.
    """
    os.environ.setdefault("MLX_ENABLE_TF32", "0")


def import_mlx_lm() -> ModuleType:
    """Import mlx-lm, which sets the open-file limit: never let that lower the limit, or fail."""
    if "mlx_lm" in sys.modules:
        return importlib.import_module("mlx_lm")
    set_limit = resource.setrlimit

    def only_raise(kind: int, limits: tuple[int, int]) -> None:
        soft, hard = resource.getrlimit(kind)
        if 0 <= soft < limits[0]:
            with contextlib.suppress(ValueError, OSError):
                set_limit(kind, (limits[0], hard))

    resource.setrlimit = only_raise
    try:
        return importlib.import_module("mlx_lm")
    finally:
        resource.setrlimit = set_limit


def release_free_memory() -> None:
    """glibc keeps what each thread has freed, so a server's footprint would creep up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
