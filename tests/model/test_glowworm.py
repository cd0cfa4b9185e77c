import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glowworm_peaks import PEAKS, found_by_swarm
from pandfog_model.tuning.glowworm import Swarm
from pandfog_model.tuning.search import tune


@pytest.mark.parametrize("seed", range(3))
def test_the_swarm_finds_all_three_peaks(seed):
    distances, _ = found_by_swarm(seed)
    assert len(distances) == len(PEAKS) == 3
    assert max(distances) < 0.05


@settings(max_examples=20)
@given(st.integers(2, 12), st.integers(1, 4), st.integers(0, 99))
def test_glowworms_stay_in_the_cube_and_move_one_step_at_most(count, dimensions, seed):
    flight = Swarm(count, step=0.2, sensor_range=2).fly(
        np.sum, dimensions, np.random.default_rng(seed)
    )
    places, values = map(np.array, zip(*(next(flight) for _ in range(8)), strict=True))
    assert ((places >= 0) & (places <= 1)).all()
    assert np.linalg.norm(np.diff(places, axis=0), axis=2).max() <= 0.2 + 1e-9
    np.testing.assert_allclose(values, places.sum(axis=2))


@pytest.mark.xdist_group("training")
@pytest.mark.slow
def test_tuning_spends_its_budget_and_never_opens_a_test_image(
    xray_manifest, xray_recipe, tmp_path
):
    (tmp_path / "broken.png").write_bytes(b"no picture")
    lines = xray_manifest.read_text().splitlines()
    rows = [f"{xray_manifest.parent}/{line}" for line in lines[1:76]]
    (manifest := tmp_path / "m.csv").write_text(
        "\n".join([lines[0], *rows, "broken.png,normal,nih,x,test"])
    )
    trials = tune(manifest, xray_recipe.trained(steps=3), trials=4)
    assert (
        len({trial.settings["learning_rate"] for trial in trials})
        == len({trial.loss for trial in trials})
        == 4
    )
