import io

import pydicom
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from pandfog.scans.tags import number, text

NAMES = {
    "ISO_IR 192": "Müller^王",
    "ISO_IR 100": "Müller^Å",
    "ISO_IR 144": "Люк^Я",
    "\\ISO 2022 IR 87": "山田^太郎",
}


@given(
    charset=st.sampled_from(sorted(NAMES)),
    syntax=st.sampled_from(
        [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
    ),
    rows=st.integers(0, 2**16 - 1),
    kinds=st.lists(st.from_regex(r"[A-Z]{0,9}", fullmatch=True), max_size=4),
)
def test_a_value_converted_once_is_what_pydicom_reads_in_each_file(charset, syntax, rows, kinds):
    dataset, file = pydicom.Dataset(), io.BytesIO()
    dataset.update(
        {
            "SpecificCharacterSet": charset,
            "PatientName": NAMES[charset],
            "Rows": rows,
            "ImageType": kinds,
        }
    )
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID, dataset.preamble = syntax, bytes(128)
    dataset.save_as(file)
    read = pydicom.dcmread(io.BytesIO(file.getvalue()))
    assert (text(read, "PatientName"), number(read, "Rows")) == (NAMES[charset], rows)
    assert (text(read, "ImageType"), text(read, "PatientID")) == ("\\".join(kinds), "")
