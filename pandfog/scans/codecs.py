"""A pydicom decoder plugin on imagecodecs, several times faster than pydicom's own plugins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

PLUGIN = "pandfog"
END_OF_IMAGE = b"\xff\xd9"
GREY_JPEG2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *GREY_JPEG2000)
READABLE_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *SYNTAXES)
DECODER_DEPENDENCIES: dict[str, tuple[str, ...]] = {}


def is_available(syntax: str) -> bool:
    """Tell pydicom whether this plugin decodes a transfer syntax."""
    return syntax in SYNTAXES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> memoryview:
    """Decode one compressed frame for pydicom."""
    # libjpeg fills in whatever is missing from a stream, and says nothing.
    if END_OF_IMAGE not in encoded.rstrip(b"\0")[-16:]:
        raise ValueError("the compressed image has no end")
    decode: Callable[..., Any]
    if runner.transfer_syntax in uid.JPEGTransferSyntaxes:
        decode = imagecodecs.jpeg8_decode
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        decode = imagecodecs.jpegls_decode
    else:
        decode = partial(imagecodecs.jpeg2k_decode, numthreads=1)
    # A stream may claim any size. Given a buffer to fill, the decoder refuses a stream that is
    # larger than the DICOM header says.
    room: Any = bytearray(runner.rows * runner.columns * max(2, runner.bits_allocated // 8))
    pixels = np.asarray(decode(encoded, out=room))
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.reshape(-1).view(np.uint8).data


def plugin_for(syntax: str) -> str:
    """The plugin to ask pydicom for; it decodes raw and run-length pixels itself."""
    return PLUGIN if syntax in SYNTAXES else ""


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
