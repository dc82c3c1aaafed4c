"""Rules as a PyTorch layer. It needs the extra "torch"."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError('This needs PyTorch: pip install "entail-logic[torch]"', name="torch")

from entail_logic.torch.layer import RuleLayer

__all__ = ["RuleLayer"]
