"""Asking Ray for a share of a GPU."""

from numbers import Real

from ....operators.errors import UsageError


def gpu_resources(flag: str, gpus: float) -> dict[str, float]:
    """Ray's options for a worker with this many GPUs. Ray gives out a fraction of one, or whole ones."""
    if not (isinstance(gpus, Real) and (0 <= gpus <= 1 or (gpus > 1 and gpus % 1 == 0))):
        raise UsageError(f"Expected {flag} to be a fraction of one GPU or whole ones, found {gpus}.")
    if not gpus:
        return {}
    return {"num_gpus": gpus}
