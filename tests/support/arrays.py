"""Comparing arrays on every supported version of NumPy."""

import numpy as np


def assert_close(found, expected, **tolerances):
    """Close values, with the same shape and dtype."""
    found, expected = np.asanyarray(found), np.asanyarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, **tolerances)
