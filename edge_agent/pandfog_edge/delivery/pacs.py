"""C-ECHO and C-STORE requests to the PACS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom import uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from pandfog.errors import FogError
from pandfog.fog.settings import Pacs
from pandfog_edge.ingest.dicom_node import VERIFICATION

TIMEOUT_S = 30


def echo(pacs: Pacs) -> None:
    """Send a C-ECHO, and raise `FogError` unless the PACS answers it with success."""
    with _association(pacs, VERIFICATION) as association:
        if not association.is_established or association.send_c_echo().get("Status") != 0:
            raise FogError("The PACS does not answer C-ECHO", "Check gateway.pacs.")


class Refusal(NamedTuple):
    """Describes an object that the PACS did not accept."""

    sop_class: str
    unsupported: bool
    """Whether the PACS rejects this SOP class altogether."""


def store(
    pacs: Pacs, files: Sequence[Path], on_association: Callable[[], object]
) -> Iterator[tuple[Path, Refusal | None]]:
    """Send each file, and yield it with its refusal, or with None if the PACS accepted it.

    Each file gets its own association, because some systems abort an association when they reject
    an object. `on_association` is called just before a file is sent.
    """
    for file in files:
        sop_class = read_file_meta_info(file).MediaStorageSOPClassUID
        with _association(pacs, sop_class) as association:
            status = None
            if association.is_established:
                on_association()
                status = association.send_c_store(pydicom.dcmread(file)).get("Status")
        taken = status is not None and code_to_category(status) in ("Success", "Warning")
        unsupported = bool(association.rejected_contexts)
        yield file, None if taken else Refusal(sop_class.name, unsupported)


@contextmanager
def _association(pacs: Pacs, sop_class: str) -> Iterator[Association]:
    """Open an association for one SOP class, or raise `FogError` if the PACS grants none.

    If the PACS answers but rejects this class, the yielded association is not established.
    """
    entity = AE(pacs.calling_ae_title)
    entity.connection_timeout, entity.acse_timeout, entity.dimse_timeout = 5, TIMEOUT_S, TIMEOUT_S
    entity.add_requested_context(
        sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
    )
    fix = f"Check gateway.pacs, and that the PACS knows the AE title {pacs.calling_ae_title}."
    try:
        association = entity.associate(pacs.host, pacs.port, ae_title=pacs.ae_title)
    except OSError as error:
        raise FogError(f"The PACS host {pacs.host} is not found", fix) from error
    if not association.is_established and not association.rejected_contexts:
        raise FogError(f"The PACS at {pacs.host}:{pacs.port} takes no association", fix)
    try:
        yield association
    finally:
        association.release()
