"""Checking that machines and a store are fit for jobs."""

from .job import doctor

__all__ = ["doctor"]
