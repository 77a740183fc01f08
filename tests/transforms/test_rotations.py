import itertools

import numpy as np
import pytest
from support.samples import SHARED

import rollmill
from rollmill.errors import SourceError, UsageError

convert = rollmill.rotations.convert
SEQUENCES = ["".join(axes) for axes in itertools.product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
FORMS = ["axis-angle", "6d", "matrix", "quaternion-wxyz", "quaternion-xyzw"]
FORMS += [f"euler-{axes}" for sequence in SEQUENCES for axes in (sequence, sequence.upper())]
QUARTER = np.pi / 2


@pytest.mark.parametrize("file", sorted(SHARED.glob("references/training.npz")))
@pytest.mark.parametrize("arms", ["single", "dual"])
def test_absolute_actions_match_diffusion_policy(file, arms, converted):
    with np.load(file) as reference:
        actions, expected = (reference[f"rotation/{arms}/{name}"] for name in ("input", "output"))
    corpus, _ = converted({"action": actions}, rotation="axis-angle:6d", cast="float32")
    assert corpus[0]["action"].dtype == expected.dtype
    np.testing.assert_allclose(corpus[0]["action"], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("6d", [0, -1, 0, 1, 0, 0]),
        ("matrix", [0, -1, 0, 1, 0, 0, 0, 0, 1]),
        ("quaternion-wxyz", [0.5**0.5, 0, 0, 0.5**0.5]),
        ("quaternion-xyzw", [0, 0, 0.5**0.5, 0.5**0.5]),
        ("euler-xyz", [0, 0, QUARTER]),
        ("euler-ZYX", [QUARTER, 0, 0]),
    ],
)
def test_a_quarter_turn_about_z(form, expected):
    np.testing.assert_allclose(convert([0, 0, QUARTER], "axis-angle", form), expected, atol=1e-12)


def test_lower_case_euler_axes_are_fixed_and_upper_case_ones_move():
    x, y = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]), np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    for form, matrix in (("euler-xyz", y @ x), ("euler-XYZ", x @ y)):
        np.testing.assert_allclose(convert([QUARTER, QUARTER, 0], form, "matrix"), matrix.ravel(), atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_turns_back_even_at_half_turns_and_gimbal_lock(form):
    corners = np.array(list(itertools.product([0, 1e-9, QUARTER, -QUARTER, np.pi, 0.3], repeat=3)))
    random = np.random.default_rng(0).normal(size=(200, 3)) * 2
    euler = form if form.startswith("euler") else "euler-xyz"
    matrices = np.concatenate([convert(corners, euler, "matrix"), convert(random, "axis-angle", "matrix")])
    there = convert(matrices.reshape(-1, 3, 3), "matrix", form)
    np.testing.assert_allclose(convert(there, form, "matrix"), matrices, atol=1e-9)


def test_a_policys_rough_output_for_two_arms_turns_back():
    actions = np.random.default_rng(1).uniform(-1, 1, (4, 8, 14)).astype(np.float32)
    output = convert(actions, "axis-angle", "6d")
    output[..., 3:9] *= 1.3
    back = convert(output, "6d", "axis-angle")
    assert (output.shape, back.dtype) == ((4, 8, 20), np.float32)
    np.testing.assert_allclose(back, actions, atol=1e-6)


@pytest.mark.slow
def test_other_layouts_say_where_their_rotations_start(converted):
    episode = {"action": np.zeros((2, 7)), "observation": np.array([[5, 0, 0, 0, 1, 6.0]] * 2)}
    with pytest.raises(SourceError, match=r"'observation' is float64\[6\].*Say where each rotation starts"):
        converted(episode, rotation="observation=quaternion-xyzw:6d")
    corpus, _ = converted(episode, rotation="observation=quaternion-xyzw:6d@1")
    assert corpus[0]["observation"].tolist() == [[5, 1, 0, 0, 0, 1, 0, 6]] * 2
    assert corpus[0]["action"].shape == (2, 7)


@pytest.mark.parametrize(
    ("values", "form", "message"),
    [
        ([0, 0, 0, 0], "quaternion-wxyz", "no rotation"),
        ([1, 0, 0, 2, 0, 0], "6d", "parallel"),
        (np.diag([1, 1, -1]), "matrix", "mirrors"),
        ([1, 0, 0, 0], "quaternion", "the name has to state it"),
        ([1, 0, 0], "euler-xxy", "euler-xyz"),
    ],
)
def test_what_is_no_rotation_is_refused(values, form, message):
    with pytest.raises(UsageError, match=message):
        convert(values, form, "axis-angle")
