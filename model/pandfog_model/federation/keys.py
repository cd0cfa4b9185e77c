"""The key pairs with which sites authenticate.

The coordinator is given each public key, in a file that is named after its site.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pandfog.errors import OutputError, SettingsError
from pandfog.storage.ownership import require_replaceable, write_output

NAME = r"\w[\w.-]{0,63}"
MAKE_ONE = (
    "`pandfog federate key NAME` makes NAME.key, which stays at the site, "
    "and NAME.pub for the coordinator."
)


def make_key(stem: Path) -> tuple[Path, Path]:
    """Write `stem.key` and `stem.pub`, and return their paths in that order.

    An existing private key is kept, never replaced.
    """
    _require_name(stem.name)
    private, public = (stem.with_name(stem.name + suffix) for suffix in (".key", ".pub"))
    key = read_private_key(private) if private.exists() else ec.generate_private_key(ec.SECP384R1())
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        if not private.exists():
            require_replaceable([public])
            content = key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.OpenSSH,
                serialization.NoEncryption(),
            )
            write_secret(private, content)
        write_output(
            public,
            key.public_key().public_bytes(
                serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
            ),
        )
    except OSError as error:
        raise OutputError(
            f"Can't write {private} ({error.strerror})", "Choose another folder."
        ) from error
    return private, public


def write_secret(path: Path, content: bytes) -> None:
    """Write a file that, if it is new, only its owner can read."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read an ECDSA key in OpenSSH format, or raise a `SettingsError`."""
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
        raise ValueError("it is not an ECDSA key")
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise SettingsError(f"{path} is no site's private key ({error})", MAKE_ONE) from error


def read_public_keys(paths: Sequence[Path]) -> dict[str, str]:
    """Return the public keys in PEM format, by site. A file's stem is its site's name.

    Raises:
        SettingsError: If a name or a key is invalid or repeated.
    """
    keys: dict[str, str] = {}
    for path in paths:
        _require_name(path.stem)
        try:
            key = serialization.load_ssh_public_key(
                path.read_text(encoding="utf-8-sig").strip().encode()
            )
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise ValueError("it is not an ECDSA key")
        except (OSError, ValueError, UnsupportedAlgorithm) as error:
            raise SettingsError(f"{path} is no site's public key ({error})", MAKE_ONE) from error
        pem = key.public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        ).decode()
        if path.stem in keys or pem in keys.values():
            raise SettingsError(
                f"{path} repeats another site's name or key", "Give each site's key only once."
            )
        keys[path.stem] = pem
    return keys


def _require_name(name: str) -> None:
    if not re.fullmatch(NAME, name):
        raise SettingsError(
            f"'{name}' can't name a site",
            "Use up to 64 letters, digits, dots, dashes and underscores.",
        )
