"""The model bundles that a gateway keeps on its disk."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from pandfog.errors import BundleError
from pandfog.inference.bundle import Bundle, load_bundle
from pandfog.inference.runtime import proven_bundle
from pandfog.storage.files import write_whole
from pandfog_edge.loops import Retries
from pandfog_edge.telemetry import log, log_error

LONGEST_PAUSE_S = 3600.0
"""The longest pause between downloads of a bundle that fails its checks. The uplink may be slow."""


class Models:
    """Holds the bundle for new jobs, `current`, and the bundles that earlier jobs began with."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pointer = folder, folder / "current"
        self.get = lru_cache(maxsize=3)(self._load)
        self._retries = Retries(LONGEST_PAUSE_S)
        self.current = self._keep(load_bundle())
        if self._pointer.exists():
            try:
                self.current = self.get(self._pointer.read_text())
            except BundleError as error:  # the next poll of the bucket fetches it again
                log_error("published model unusable", error)

    def adopt(self, sha256: str, fetch: Callable[[], bytes]) -> None:
        """Use this bundle for new jobs, if it has this hash and passes its known-answer test.

        Raises `BundleError` if it does not.
        """
        if sha256 != self.current.sha256 and self._retries.is_due(sha256):
            try:
                bundle = self._keep(proven_bundle(sha256, fetch))
            except BundleError:
                self._retries.postpone(sha256)
                raise
            write_whole(self._pointer, sha256.encode())
            self.current = bundle
            log("model adopted", model=sha256)

    def _keep(self, bundle: Bundle) -> Bundle:
        """Save a bundle in the folder.

        The shipped bundle is saved too, because an upgrade may replace it while its jobs are
        unfinished.
        """
        path = self._folder / f"{bundle.sha256}.zip"
        if not path.exists() or path.read_bytes() != bundle.content:
            write_whole(path, bundle.content)
        return bundle

    def _load(self, sha256: str) -> Bundle:
        return proven_bundle(sha256, (self._folder / f"{sha256}.zip").read_bytes)
