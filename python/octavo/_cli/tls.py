"""The server's TLS flags. Their files are read before the model loads."""

import argparse
import contextlib
import ssl
from collections.abc import Iterator
from typing import NoReturn


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS")
    for name, meaning in (
        ("certfile", "the certificate chain in PEM; with it, the server speaks only HTTPS"),
        ("keyfile", "its private key in PEM, unless that is in the same file"),
        ("ca-certs", "the authorities that clients' certificates are checked against"),
    ):
        group.add_argument(f"--ssl-{name}", metavar="FILE", help=meaning)
    group.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=[int(mode) for mode in ssl.VerifyMode],
        default=0,
        help="a client's certificate is 0: not asked for (default), 1: optional, 2: required",
    )
    group.add_argument(
        "--ssl-ciphers", metavar="LIST", help="cipher suites for TLS 1.2, in OpenSSL's notation"
    )


def tls_context(args: argparse.Namespace) -> ssl.SSLContext | None:
    if args.ssl_certfile is None:
        if args.ssl_cert_reqs or {args.ssl_keyfile, args.ssl_ca_certs, args.ssl_ciphers} != {None}:
            raise ValueError("the other --ssl flags need --ssl-certfile")
        return None
    if args.ssl_cert_reqs and args.ssl_ca_certs is None:
        raise ValueError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_identity(context, args.ssl_certfile, args.ssl_keyfile)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    if args.ssl_ca_certs is not None:
        with _blaming(f"--ssl-ca-certs {args.ssl_ca_certs}", "it has no certificate in PEM"):
            context.load_verify_locations(args.ssl_ca_certs)
    if args.ssl_ciphers is not None:
        with _blaming(f"--ssl-ciphers {args.ssl_ciphers}", "it selects no cipher suite"):
            context.set_ciphers(args.ssl_ciphers)
    return context


def _load_identity(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    """OpenSSL does not say which of the two files is bad, so the certificate is read first."""
    certificate = f"--ssl-certfile {certfile}"
    key = certificate if keyfile is None else f"--ssl-keyfile {keyfile}"

    def refuse_to_prompt() -> NoReturn:
        raise ValueError(f"{key}: the key is encrypted; decrypt it with `openssl pkey`")

    with _blaming(certificate, "it has no certificate in PEM"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certfile)
    with _blaming(key, f"it has no usable key in PEM for the certificate in {certfile}"):
        context.load_cert_chain(certfile, keyfile, refuse_to_prompt)


@contextlib.contextmanager
def _blaming(flag: str, complaint: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        detail = getattr(error, "reason", None)
        raise ValueError(f"{flag}: {complaint}" + (f" ({detail})" if detail else "")) from None
    except OSError as error:
        raise OSError(f"{flag}: {error.strerror}") from None
