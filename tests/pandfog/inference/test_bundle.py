import io
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from pandfog.errors import BundleError
from pandfog.inference.bundle import CHEST_NETWORKS, KNOWN_ANSWER, Bundle, load_bundle
from pandfog.inference.runtime import check_known_answer, proven_bundle
from support import members_of


def test_the_shipped_bundle_is_small_non_commercial_and_the_one_that_its_card_describes():
    bundle = load_bundle()
    assert (files("pandfog") / "assets" / "compact.zip").stat().st_size < 10e6
    assert bundle.manifest.licence == "CC-BY-NC-SA-4.0"
    assert bundle.sha256 in (Path(files("pandfog")) / "assets" / "MODEL_CARD.md").read_text()
    assert len(np.unique(bundle.known_answer()[1])) >= 3


@pytest.mark.parametrize(
    ("member", "key"),
    [(KNOWN_ANSWER, "labels"), *((n.known_answer, "logits") for n in CHEST_NETWORKS)],
)
def test_a_wrong_known_answer_is_refused(member, key):
    shipped, buffer = load_bundle(), io.BytesIO()
    known = dict(np.load(io.BytesIO(shipped.member(member))))
    np.savez(buffer, **known | {key: np.minimum(known[key], 1)})
    members = members_of(shipped) | {member: buffer.getvalue()}
    with pytest.raises(BundleError, match="known answer"):
        check_known_answer(Bundle.pack(shipped.manifest, members))


def test_other_bytes_another_hash_and_a_later_format_are_refused(tmp_path):
    shipped = load_bundle()
    with pytest.raises(BundleError, match="can't be read"):
        load_bundle(tmp_path / "absent.zip")
    with pytest.raises(BundleError, match="no model bundle"):
        Bundle.from_bytes(shipped.content[:1000])
    with pytest.raises(BundleError, match="another hash"):
        proven_bundle("0" * 64, lambda: shipped.content)
    with pytest.raises(BundleError, match="format_version"):
        Bundle.pack(shipped.manifest.model_copy(update={"format_version": 3}), {})
