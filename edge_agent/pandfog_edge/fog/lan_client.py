"""The worker's HTTPS client for a gateway. It accepts only the certificate in the assignment."""

from functools import lru_cache

import urllib3

from pandfog.fog.messages import Address, Assign

TIMEOUT = urllib3.Timeout(connect=3, read=20)


class UnreachableError(Exception):
    """The gateway did not answer, or presented the wrong certificate."""


class RefusedError(Exception):
    """The gateway rejected the request.

    The slab is already done, the job has ended, or the result failed verification.
    """


def get_model(assign: Assign) -> bytes:
    """Download the bundle that the assigned job uses."""
    return _request(assign, "GET", "model").data


def get_slab(assign: Assign, slab: int) -> tuple[bytes, bytes]:
    """Download a slab, and return the array's metadata and the slab's chunk."""
    response = _request(assign, "GET", f"slabs/{slab}")
    cut = int(response.headers["metadata-length"])
    return response.data[:cut], response.data[cut:]


def put_result(assign: Assign, slab: int, content: bytes) -> None:
    """Upload a slab's result to the gateway."""
    _request(assign, "PUT", f"results/{slab}", content)


def _request(
    assign: Assign, method: str, path: str, body: bytes | None = None
) -> urllib3.BaseHTTPResponse:
    """Send a request with the job's token. Raises `UnreachableError` or `RefusedError`."""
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
    """Return a connection pool that pins the gateway's certificate fingerprint.

    The pin replaces a certificate authority. The single retry covers a stale connection.
    """
    return urllib3.HTTPSConnectionPool(
        address.host,
        address.port,
        TIMEOUT,
        cert_reqs="CERT_NONE",
        assert_fingerprint=address.fingerprint,
        retries=1,
    )
