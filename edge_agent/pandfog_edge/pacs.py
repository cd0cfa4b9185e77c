"""Talking to the PACS."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pydicom
from pydicom import uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from pandfog.errors import FogError
from pandfog.fog.settings import Pacs
from pandfog_edge.dicom_node import VERIFICATION

TIMEOUT_S = 30


def echo(pacs: Pacs) -> None:
    with _association(pacs, [VERIFICATION]) as association:
        if association.send_c_echo().get("Status") != 0:
            raise FogError("The PACS does not answer C-ECHO", "Check gateway.pacs.")


def store(pacs: Pacs, files: Sequence[Path]) -> None:
    """Send all that the PACS will take, and raise unless that was everything."""
    datasets, refused = [pydicom.dcmread(file) for file in files], []
    with _association(pacs, {dataset.SOPClassUID for dataset in datasets}) as association:
        accepted = {context.abstract_syntax for context in association.accepted_contexts}
        for dataset in datasets:
            may_send = association.is_established and dataset.SOPClassUID in accepted
            status = association.send_c_store(dataset).get("Status") if may_send else None
            if status is None or code_to_category(status) not in ("Success", "Warning"):
                refused.append(dataset.SOPClassUID.name)
    if refused:
        raise FogError(
            f"The PACS did not take: {', '.join(refused)}", "Let it accept them, or narrow gateway.pacs.send."
        )


@contextmanager
def _association(pacs: Pacs, sop_classes: Iterable[str]) -> Iterator[Association]:
    entity = AE(pacs.calling_ae_title)
    entity.connection_timeout, entity.acse_timeout, entity.dimse_timeout = 5, TIMEOUT_S, TIMEOUT_S
    for sop_class in sop_classes:
        entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
    fix = f"Check gateway.pacs, and that the PACS knows the AE title {pacs.calling_ae_title}."
    try:
        association = entity.associate(pacs.host, pacs.port, ae_title=pacs.ae_title)
    except OSError as error:
        raise FogError(f"The PACS host {pacs.host} is not found", fix) from error
    if not association.is_established:
        raise FogError(f"The PACS at {pacs.host}:{pacs.port} takes no association", fix)
    try:
        yield association
    finally:
        association.release()
