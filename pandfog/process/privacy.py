"""Settings of a whole process that keep identity out of its logs. The library itself never applies them."""

import logging
import warnings


def silence_pydicom() -> None:
    """Its complaints quote tag values, which may name the patient. Those that matter become our own errors."""
    warnings.filterwarnings("ignore", module=r"pydicom\.")
    logging.getLogger("pydicom").propagate = False
