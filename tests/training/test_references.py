"""What diffusion-policy's own code returns, where the optional reference file is at hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import assert_close
from support.samples import SAMPLES, SHARED

import rollmill

FILE = SHARED / "references/training.npz"
REFERENCES = dict(np.load(FILE)) if FILE.exists() else {}
CLOSE = {"rtol": 1e-6, "atol": 1e-6}


def cases(kind):
    names = sorted({key.split("/")[1] for key in REFERENCES if key.startswith(kind + "/")})
    return [(kind, name) for name in names]


def check_sampler(name, case, url, write):
    rollmill.convert(SAMPLES["replay-buffer-lowdim"].path, url, workers=0, progress=False)
    corpus = rollmill.open(url)
    horizon, before, after, k = case["settings"]
    first = {"observation/obs": k} if k else None

    windows = corpus[case["episode_mask"]].windows(horizon, before, after, first=first)

    batch, (places, starts) = windows[...], windows.locate(...)
    assert_array_equal(batch["action"], case["action"], strict=True)
    assert_array_equal(batch["observation/obs"], case["observation/obs"][:, : k or None], strict=True)
    lengths = corpus.episodes["num_steps"].to_numpy()
    in_buffer = (np.cumsum(lengths) - lengths)[case["episode_mask"]][places] + np.maximum(starts, 0)
    in_window, real = batch["mask"].argmax(axis=1), batch["mask"].sum(axis=1)
    assert_array_equal(np.stack([in_buffer, in_buffer + real, in_window, in_window + real], 1), case["indices"])


def check_split(name, case, url, write):
    corpus = write([{"action": [0]}] * int(case["n_episodes"]))

    sides = corpus.split(float(case["val_ratio"]), int(case["seed"]), max_train=int(case["max_n"]))

    for side, mask in zip(sides, (case["train_mask"], case["val_mask"]), strict=True):
        assert side.episodes["id"] == corpus[mask].episodes["id"]


def check_normalizer(name, case, url, write):
    if "input" in case:
        corpus = write([{"action": case["input"][:2]}, {"action": case["input"][2:]}])
        for figure in ("min", "max", "mean", "std"):
            assert_allclose(getattr(corpus.stats()["action"], figure), case[figure], **CLOSE)
        fitted = {"range/": corpus.normalizer("range"), "fit/": corpus.normalizer("range", constant_below=1e-4)}
    else:
        fitted = {"": write([{"action": REFERENCES[f"rotation/{name}/output"]}]).normalizer("absolute_action")}
    for prefix, normalizer in fitted.items():
        assert_close(normalizer["action"].scale, case[prefix + "scale"], **CLOSE)
        assert_close(normalizer["action"].offset, case[prefix + "offset"], **CLOSE)


CHECKS = {"sampler": check_sampler, "split": check_split, "normalizer": check_normalizer}


@pytest.mark.parametrize(("kind", "name"), [case for kind in CHECKS for case in cases(kind)])
def test_the_reference_is_reproduced(kind, name, url, write):
    prefix = f"{kind}/{name}/"
    case = {key.removeprefix(prefix): values for key, values in REFERENCES.items() if key.startswith(prefix)}
    CHECKS[kind](name, case, url, write)
