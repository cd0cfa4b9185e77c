"""The worker's side of the LAN. It talks only to the certificate that the assignment names."""

from functools import lru_cache

import urllib3

from pandfog.fog.messages import Address, Assign

TIMEOUT = urllib3.Timeout(connect=3, read=20)


class UnreachableError(Exception):
    """No answer, or the wrong certificate."""


class RefusedError(Exception):
    """The gateway has no use for this: the slab is done, the job has ended, or the result did not verify."""


def get_model(assign: Assign) -> bytes:
    return _request(assign, "GET", "model").data


def get_slab(assign: Assign, slab: int) -> tuple[bytes, bytes]:
    response = _request(assign, "GET", f"slabs/{slab}")
    cut = int(response.headers["metadata-length"])
    return response.data[:cut], response.data[cut:]


def put_result(assign: Assign, slab: int, content: bytes) -> None:
    _request(assign, "PUT", f"results/{slab}", content)


def _request(
    assign: Assign, method: str, path: str, body: bytes | None = None
) -> urllib3.BaseHTTPResponse:
    headers = {"authorization": f"Bearer {assign.token}"}
    try:
        response = _pool(assign.address).request(
            method, f"/jobs/{assign.job}/{path}", body=body, headers=headers, redirect=False
        )
    except urllib3.exceptions.HTTPError as error:
        raise UnreachableError from error
    if response.status >= 300:
        raise RefusedError(response.status)
    return response


@lru_cache(maxsize=8)
def _pool(address: Address) -> urllib3.HTTPSConnectionPool:
    """The fingerprint takes the place of a certificate authority. One retry covers a connection that has gone stale."""
    return urllib3.HTTPSConnectionPool(
        address.host,
        address.port,
        TIMEOUT,
        cert_reqs="CERT_NONE",
        assert_fingerprint=address.fingerprint,
        retries=1,
    )
