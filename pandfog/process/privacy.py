"""Process-wide settings that keep patients' identity out of the logs.

Only programs apply them; the library itself never does.
"""

import logging
import warnings


def silence_pydicom() -> None:
    """Suppress pydicom's warnings and logs, which quote tag values that may name the patient.

    The problems that matter are raised as our own errors.
    """
    warnings.filterwarnings("ignore", module=r"pydicom\.")
    logging.getLogger("pydicom").propagate = False
