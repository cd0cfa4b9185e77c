import numpy as np
import onnx
import pytest

import pandfog
from support import cli

DESCRIPTION = """
name = "thresholds"
licence = "MIT"
channels = [
  {segment = "lung"}, {segment = "ground_glass"}, {segment = "consolidation"}, {segment = "bone"}
]

[preprocessing]
pixel_mm = 2
window_hu = [-1024, 400]
context_mm = 0
side_multiple = 4

[interface]
slices = 1
input_range = [-1024, 400]
outputs = "classes"

[[segments]]
key = "bone"
name = "Bone"
mask = "skeleton"
value = 1
colour = [200, 40, 200]
type = ["272673000", "SCT", "Bone"]
"""


def wrapped(folder, description, **options):
    """A network whose classes are the nearest of five densities, the first being soft tissue."""
    network = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        nearest (float[1, 1, H, W] hu) => (float[1, 5, H, W] scores)
        <float[1, 5, 1, 1] levels = {0, -850, -470, -300, 500}>
        { off = Sub(hu, levels)  size = Abs(off)  scores = Neg(size) }
    """)
    onnx.save(network, folder / "net.onnx")
    (folder / "net.toml").write_text(description)
    return cli("wrap", "net.onnx", "net.toml", "-o", "model.zip", cwd=folder, **options)


def test_a_users_network_is_served_with_its_own_segments(phantom, phantom_result, tmp_path):
    wrapped(tmp_path, DESCRIPTION)
    result = pandfog.segment(pandfog.Volume.from_array(*phantom), model=tmp_path / "model.zip")
    assert np.median(phantom[0][result.segmentation.mask("skeleton") > 0]) > 250
    assert np.mean(result.lungs == phantom_result.lungs) > 0.95
    assert result.report.model.licence == "MIT; anatomy and lobes networks CC-BY-NC-SA-4.0"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("slices = 1", "slices = 3", "does not take the input"),
        ('"classes"', '"logits"', "gives the shape"),
        ("licence", "license", "unknown keys: license"),
        (', {segment = "bone"}', "", "no channel marks bone"),
        ("input_range = [-1024, 400]", "", "marks nothing"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, old, new, cause):
    assert cause in wrapped(tmp_path, DESCRIPTION.replace(old, new), check=False).stderr
    assert not (tmp_path / "model.zip").exists()
