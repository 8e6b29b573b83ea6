import importlib
import sys


def hide_broken_torchvision() -> None:
    """A torchvision built for another torch breaks all of transformers; its absence does not."""
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError, OSError):
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        sys.modules["torchvision"] = None  # type: ignore[assignment]
