"""Model bundles: a zip with a network and all that is needed to serve, check and retrain it."""

import hashlib
import io
import json
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, JsonValue, ValidationError, model_validator

from pandfog.errors import BundleError, list_problems
from pandfog.image.arrays import Bytes
from pandfog.image.segments import LUNGS, STANDARD_SEGMENTS, SegmentTable
from pandfog.inference.channels import MOST_LABELS, STANDARD_CHANNELS, Channel, channels_by_mask
from pandfog.inference.preprocessing import Interface, Preprocessing
from pandfog.inference.slab import GUIDE_STRIDE, POSSIBLE, Slab, chest_box

MANIFEST, GRAPH = "bundle.json", "model.onnx"
KNOWN_ANSWER, WEIGHTS = "known_answer.npz", "weights.npz"
SECOND_OPINION = "second_opinion.zip"
INPUT, GUIDE, OUTPUT = "images", "guide", "logits"
SEGMENTER, CLASSIFIER, SHIPPED = "ct-segmentation", "xray-classification", "shipped"
SHIPPED_FILE = files("pandfog") / "assets" / "compact.zip"
KINDS = {
    SEGMENTER: ("outlines CT", "pandfog segment"),
    CLASSIFIER: ("classifies X-rays", "pandfog classify"),
}
FIX = "Give a file made by `pandfog export`; one from a later release needs that release."


class ChestNetwork(NamedTuple):
    """One of the 3D networks that run once for a scan: its key in the manifest, and its files."""

    key: str
    graph: str
    known_answer: str
    weights: str

    @property
    def files(self) -> tuple[str, ...]:
        return self.graph, self.known_answer, self.weights


CHEST_NETWORKS = ANATOMY_NETWORK, LOBE_NETWORK = tuple(
    ChestNetwork(key, f"{key}.onnx", f"{key}_{KNOWN_ANSWER}", f"{key}_{WEIGHTS}")
    for key in ("anatomy", "lobes")
)


class NetworkManifest(BaseModel, frozen=True):
    """Where one of a bundle's further networks came from."""

    licence: str
    provenance: dict[str, JsonValue]


class AnatomyManifest(NetworkManifest, frozen=True):
    """Where a bundle's anatomy network came from, and how it is run."""

    preprocessing: Preprocessing


class LobeManifest(NetworkManifest, frozen=True):
    """Where a bundle's lobe network came from, and how well it does."""

    dice: float | None = Field(None, gt=0, le=100)
    """Its mean Dice on patients that it did not learn from, if that was measured."""


class Manifest(BaseModel, frozen=True):
    """`bundle.json`: what the networks give, and how they are run.

    Version 1 has only the fields without a default, and means the defaults of the others.
    """

    format_version: Literal[1, 2] = 2
    kind: Literal["ct-segmentation"] = "ct-segmentation"
    name: str
    preprocessing: Preprocessing
    segments: SegmentTable = STANDARD_SEGMENTS
    channels: tuple[Channel, ...] = Field(STANDARD_CHANNELS, min_length=1, max_length=100)
    mirrored: bool = True
    """Whether every second slice is run mirrored, where slices lie close enough to be blended."""
    interface: Interface = Interface()
    guided: bool = False
    """Whether the lesion network takes the anatomy as a second input, and runs only near lung."""
    skips_slices: bool = False
    """Whether it leaves out the slices that hold no lung. A guided one always does."""
    anatomy: AnatomyManifest | None = None
    """Without an anatomy network of its own, a bundle is served with the shipped one."""
    lobes: LobeManifest | None = None
    """Without a lobe network of its own, a bundle is served with the shipped one."""
    second_opinion: NetworkManifest | None = None
    """A guided network, which labels a scan again if this one's outline is in doubt."""
    spread: float | None = Field(None, ge=0, le=10)
    """How far the square root of an involved percentage may be off, if that was calibrated."""
    licence: str
    provenance: dict[str, JsonValue]

    @property
    def needs_guide(self) -> bool:
        return self.guided or self.skips_slices

    def box(self, guide: Bytes) -> list[slice]:
        """The rows and columns of one slice's guide that the lesion network runs on, if any.

        One that is not guided needs the whole slice: on the box alone, it marks less opacity.
        """
        if self.guided:
            return chest_box(guide, self.preprocessing)
        if self.skips_slices and guide.max() < POSSIBLE:
            return []
        return [slice(0, size) for size in guide.shape[1:]]

    @property
    def label_count(self) -> int:
        """How many different labels the network can give, 0 included."""
        return prod(len(group) + 1 for group in channels_by_mask(self.channels, self.segments))

    @model_validator(mode="after")
    def _channels_fit_the_segments(self) -> Self:
        if self.channels[0].segment:
            raise ValueError("the first channel marks lung, so its segment must be null")
        marked = {channel.segment for channel in self.channels[1:]}
        marked |= {channel.left for channel in self.channels if channel.left}
        listed = {segment.key for segment in self.segments if segment.mask != LUNGS}
        if unknown := marked - listed:
            wrong, known = (", ".join(sorted(map(str, keys))) for keys in (unknown, listed))
            raise ValueError(f"a channel can't mark {wrong}, only {known}")
        if unmarked := listed - marked:
            raise ValueError(f"no channel marks {', '.join(sorted(unmarked))}")
        if any(c.refines is not None and c.refines >= i for i, c in enumerate(self.channels)):
            raise ValueError("a channel can refine only an earlier one")
        if (self.preprocessing.side or self.preprocessing.side_multiple) % GUIDE_STRIDE:
            raise ValueError(f"side and side_multiple must be multiples of {GUIDE_STRIDE}")
        if self.guided and not self.anatomy:
            raise ValueError("a guided network needs the anatomy network that it was made for")
        if self.label_count > MOST_LABELS:
            raise ValueError(f"the masks can overlap in more than {MOST_LABELS} ways")
        return self


@dataclass(frozen=True, eq=False)
class Archive[M: BaseModel]:
    """A bundle of either kind."""

    kind: ClassVar[str]
    manifest_type: ClassVar[Any]
    content: bytes
    sha256: str
    manifest: M

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a bundle from a file, or the shipped one for the word "shipped"."""
        return cls.from_bytes(read_bundle(path))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Open a bundle. Raises `BundleError` if it is damaged or of the other kind."""
        kind = kind_of(content)
        if kind != cls.kind and kind in KINDS:
            (theirs, command), (ours, _) = KINDS[kind], KINDS[cls.kind]
            raise BundleError(
                f"This model {theirs}, and one that {ours} is needed", f"It is for `{command}`."
            )
        try:
            manifest = cls.manifest_type.model_validate_json(_member(content, MANIFEST))
        except ValidationError as error:
            raise BundleError(
                f"The bundle's {MANIFEST} can't be used ({list_problems(error.errors())})",
                "Correct it, or export again. A bundle from a later release needs that release.",
            ) from error
        return cls(content, hashlib.sha256(content).hexdigest(), manifest)

    @classmethod
    def pack(cls, manifest: M, members: dict[str, bytes], *, compressed: bool = False) -> Self:
        """Make a bundle from its manifest and its other files.

        The zip has no time stamps, so equal parts give an equal hash. By default it is not
        compressed, so loading it inflates nothing.
        """
        buffer, method = io.BytesIO(), zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(MANIFEST), manifest.model_dump_json(indent=2))
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, method)
        return cls.from_bytes(buffer.getvalue())

    def names(self) -> list[str]:
        """The bundle's files, less its manifest."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return [name for name in archive.namelist() if name != MANIFEST]

    def member(self, name: str) -> bytes:
        """Read one file of the bundle."""
        return _member(self.content, name)


class Bundle(Archive[Manifest]):
    """A bundle whose network segments CT."""

    kind, manifest_type = SEGMENTER, Manifest

    def known_answer(self) -> tuple[Slab, Bytes]:
        """A synthetic slab, and the labels that the network gave it in Flax."""
        with np.load(io.BytesIO(self.member(KNOWN_ANSWER))) as arrays:
            slab = Slab(arrays["slices"], int(arrays["context"]), arrays.get("guide"))
            return slab, arrays["labels"]

    @cached_property
    def second_opinion(self) -> Bundle | None:
        """The guided network for scans on which this one is in doubt, as a bundle of its own."""
        has_one = self.manifest.second_opinion
        return Bundle.from_bytes(self.member(SECOND_OPINION)) if has_one else None

    @property
    def licence(self) -> str:
        """The licence of the lesion network, and of each further network that has another."""
        ours, others = self.manifest.licence, defaultdict(list)
        for network in CHEST_NETWORKS:
            others[self.about(network).licence].append(network.key)
        if second := self.manifest.second_opinion:
            others[second.licence].append("guided")
        return ours + "".join(
            f"; {' and '.join(keys)} network{'s' * (len(keys) > 1)} {terms}"
            for terms, keys in others.items()
            if terms != ours
        )

    @property
    def lobe_dice(self) -> float | None:
        """How closely this bundle's estimates match true lobes, if that is known."""
        about = self.owner_of(LOBE_NETWORK).manifest.lobes
        return about.dice if about else None

    def owner_of(self, network: ChestNetwork) -> Bundle:
        """The bundle that has this network for this one: itself, or else the shipped one."""
        return self if getattr(self.manifest, network.key) else _shipped()

    def about(self, network: ChestNetwork) -> NetworkManifest:
        """What the manifest of a network's owner says about it."""
        entry: NetworkManifest = getattr(self.owner_of(network).manifest, network.key)
        return entry


def is_shipped(path: str | PathLike[str]) -> bool:
    """Whether this is the word that stands for the bundle shipped with PANDFOG."""
    return str(path) == SHIPPED


def load_bundle(path: str | PathLike[str] | None = None) -> Bundle:
    """Load the bundle at `path`, or the shipped one for None or the word "shipped"."""
    return _shipped() if path is None or is_shipped(path) else Bundle.load(path)


def read_bundle(path: str | PathLike[str]) -> bytes:
    """Read a bundle's file without opening it as a zip."""
    try:
        return (SHIPPED_FILE if is_shipped(path) else Path(path)).read_bytes()
    except OSError as error:
        raise BundleError(
            f"The model bundle {path} can't be read ({error.strerror})", FIX
        ) from error


def kind_of(content: bytes) -> str:
    """The kind that a bundle's manifest states, or an empty string if it states none."""
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(_member(content, MANIFEST))["kind"])
    return ""


@cache
def _shipped() -> Bundle:
    return Bundle.load(SHIPPED)


def _member(content: bytes, name: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return archive.read(name)
    except (zipfile.BadZipFile, KeyError) as error:
        raise BundleError(f"The file is damaged or is no model bundle ({error})", FIX) from error
