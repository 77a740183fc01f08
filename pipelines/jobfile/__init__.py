"""Job files: ordered steps in YAML, run here or submitted to a cluster."""

from .job import run

__all__ = ["run"]
