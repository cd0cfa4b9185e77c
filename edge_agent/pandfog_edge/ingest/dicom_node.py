"""The gateway's DICOM listener, which accepts C-ECHO and C-STORE from listed senders only."""

from ipaddress import ip_address

from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt
from pynetdicom.events import Event
from pynetdicom.transport import ThreadedAssociationServer

from pandfog.errors import FogError, OutputError
from pandfog.fog.settings import DicomNode
from pandfog.scans.codecs import READABLE_SYNTAXES
from pandfog.scans.headers import CT_CLASSES, LOSSY_SYNTAXES, not_a_ct_slice
from pandfog_edge.ingest.studies import Studies
from pandfog_edge.telemetry import log, log_error

VERIFICATION = "1.2.840.10008.1.1"
SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
REJECTED_PERMANENT, SERVICE_USER, CALLING_AE_NOT_RECOGNIZED = 0x01, 0x01, 0x03


def start_node(settings: DicomNode, studies: Studies) -> ThreadedAssociationServer:
    """Start the listener on its own thread. Raises `FogError` if its port can't be used."""
    entity = AE(settings.ae_title)
    entity.require_called_aet = True
    entity.require_calling_aet = [sender.ae_title for sender in settings.senders]
    entity.maximum_pdu_size = 2**20
    entity.add_supported_context(VERIFICATION)
    # The first transfer syntax in this list that the sender proposes is chosen, so a lossy one is
    # accepted only if nothing else is proposed.
    preferred = sorted(
        READABLE_SYNTAXES, key=lambda syntax: (syntax in LOSSY_SYNTAXES, syntax.is_compressed)
    )
    for context in AllStoragePresentationContexts:
        if sop_class := context.abstract_syntax:
            entity.add_supported_context(
                sop_class, preferred if sop_class in CT_CLASSES else ALL_TRANSFER_SYNTAXES
            )

    def admit(event: Event) -> None:
        """Reject an association unless its AE title and address both match a listed sender."""
        caller = event.assoc.requestor
        title, called = (
            getattr(caller.primitive, f"{end}_ae_title", "").strip()
            for end in ("calling", "called")
        )
        address = ip_address(caller.address)
        if called != settings.ae_title:  # pynetdicom rejects it
            log(
                "association for another AE title refused",
                address=str(address),
                calling=title,
                called=called,
            )
        elif not any(
            sender.ae_title == title and address in sender.host for sender in settings.senders
        ):
            log("unlisted sender refused", address=str(address), calling=title)
            event.assoc.acse.send_reject(
                REJECTED_PERMANENT, SERVICE_USER, CALLING_AE_NOT_RECOGNIZED
            )
            event.assoc.kill()  # waits until the rejection has been sent

    def store(event: Event) -> int:
        """Store a CT image, and return the C-STORE status.

        A whole study also holds dose reports, and perhaps our own results. These are acknowledged
        but not kept.
        """
        try:
            if event.request.AffectedSOPClassUID in CT_CLASSES or not not_a_ct_slice(event.dataset):
                studies.receive(event.dataset, event.encoded_dataset())
        except Exception as error:
            log_error("image refused", error)
            return (
                OUT_OF_RESOURCES if isinstance(error, OSError | OutputError) else CANNOT_UNDERSTAND
            )
        return SUCCESS

    try:
        server = entity.start_server(
            (str(settings.listen), settings.port),
            block=False,
            evt_handlers=[(evt.EVT_REQUESTED, admit), (evt.EVT_C_STORE, store)],
        )
    except OSError as error:
        raise FogError(
            f"The DICOM node can't listen on port {settings.port} ({error.strerror})",
            "Change gateway.dicom.port.",
        ) from error
    assert server is not None
    return server
