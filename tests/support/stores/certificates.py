"""PEM files for servers and clients that speak TLS on loopback."""

import functools

from tests.support.servers import HOST


def write_certificates(folder):
    """Write one identity for both ends, with an authority that signed it and another.

    ``pair.pem`` is ``key.pem`` and ``cert.pem`` in one.
    """
    for name, pem in _files().items():
        (folder / name).write_bytes(pem)


@functools.cache
def _files():
    import trustme
    from cryptography.hazmat.primitives import serialization as pem

    authority = trustme.CA()
    issued = authority.issue_cert(HOST)
    cert = issued.cert_chain_pems[0].bytes()
    # Java reads PKCS #8 only.
    key = pem.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )
    return {
        "ca.pem": authority.cert_pem.bytes(),
        "other-ca.pem": trustme.CA().cert_pem.bytes(),
        "cert.pem": cert,
        "key.pem": key,
        "pair.pem": key + cert,
    }
