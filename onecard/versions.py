"""The versions of torch from the oldest to the newest that the tests pass on. The engine relies on private names."""

from onecard.messages import UserError

SUPPORTED = "2.11", "2.12", "2.13", "2.14"  # pyproject.toml allows the same
INSTALL = "pip install --force-reinstall torch==2.14.1 torchvision==0.29.1"


def require_supported_torch() -> None:
    """Refuse any other. On 2.16, for one, fused kernels round Python's numbers and so give wrong gradients."""
    import torch

    if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
        raise UserError(
            f"torch {torch.__version__} is not supported: onecard runs on {SUPPORTED[0]} to {SUPPORTED[-1]}, and "
            f"another version may give wrong results. Run `{INSTALL}`. On Windows, or for a card before the RTX 20 "
            "series, docs/install.md names the index to add."
        )
