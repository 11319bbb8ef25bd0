"""Certificate verification, the same for FFmpeg's connections and for Python's."""

import re
import socket
import ssl
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from barreleye import limits
from barreleye.errors import BarreleyeError
from barreleye.files import PathLike, require_file
from barreleye.urls import Url

_TLS_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322, "tls": 443}
# Debian and Alpine; Red Hat; SUSE. PyAV's GnuTLS looks only in Red Hat's location by itself.
_LINUX_CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/ca-bundle.pem",
)
_PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_HANDSHAKE_TIMEOUT = 5.0


@dataclass(frozen=True)
class TlsOptions:
    """How to verify a server's certificate and host name.

    ca_files  PEM or DER certificates to trust in addition to the system's authorities
    insecure  skip verification
    """

    ca_files: tuple[Path, ...] = ()
    insecure: bool = False

    def __or__(self, other: TlsOptions) -> TlsOptions:
        return TlsOptions(self.ca_files + other.ca_files, self.insecure or other.insecure)

    def read_certificates(self) -> str:
        """Return the certificates in `ca_files` as PEM. Raises if a file has no valid one."""
        return "".join(map(_read_ca_file, self.ca_files))

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a client context for Python's connections."""
        context = ssl.create_default_context(cafile=_find_system_bundle())
        # Strict mode rejects most home-made authorities, which FFmpeg and browsers accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.ca_files:
            context.load_verify_locations(cadata=self.read_certificates())
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def to_ffmpeg_options(self) -> dict[str, str]:
        """Return the protocol options for `av.open`."""
        if self.insecure:
            return {"tls_verify": "0"}
        if self.ca_files:
            return {"tls_verify": "1", "ca_file": _write_bundle(self.read_certificates()).name}
        bundle = _find_system_bundle()
        return {"tls_verify": "1"} | ({"ca_file": bundle} if bundle else {})


def build_tls_options(ca_file: PathLike | None, insecure: bool | None) -> TlsOptions:
    """Return the options for the arguments `ca_file` and `insecure`. Raises for a bad file."""
    tls = TlsOptions((Path(ca_file).absolute(),) if ca_file else (), bool(insecure))
    tls.read_certificates()
    return tls


def _find_system_bundle() -> str | None:
    """Return the path of the system's authorities on Linux. Other systems have a store."""
    if sys.platform != "linux":
        return None
    paths = (ssl.get_default_verify_paths().cafile, *_LINUX_CA_BUNDLES)
    return next((path for path in paths if path and Path(path).is_file()), None)


@cache
def _write_bundle(certificates: str) -> IO[bytes]:
    """Join the system's authorities and `certificates`, since FFmpeg accepts only one file.

    The temporary file is deleted when the process exits.
    """
    system_bundle = _find_system_bundle()
    file = NamedTemporaryFile(prefix="barreleye-", suffix=".pem", delete_on_close=False)  # noqa: SIM115
    file.write(Path(system_bundle).read_bytes() + b"\n" if system_bundle else b"")
    file.write(certificates.encode())
    file.close()
    return file


def _read_ca_file(path: Path) -> str:
    require_file(path, limits.SETTINGS_FILE_BYTES)
    data = path.read_bytes()
    blocks = _PEM_CERTIFICATE.findall(data.decode("ascii", "ignore").replace("\0", ""))
    certificates = "\n".join(blocks or [ssl.DER_cert_to_PEM_cert(data)]) + "\n"
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except ssl.SSLError:
        raise BarreleyeError(
            f"--ca-file must contain certificates in PEM or DER format, but {path} has none"
        ) from None
    return certificates


def describe_certificate_error(error: BaseException | None) -> str | None:
    """Return a one-line message if a failed verification caused `error`, else None."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    return (
        f"its TLS certificate failed verification ({error.verify_message.rstrip('.')}); "
        "trust it with --ca-file FILE, or skip verification with --insecure"
    )


def check_certificate(url: Url, tls: TlsOptions) -> str | None:
    """Return an error message if the certificate of `url`'s server fails verification.

    FFmpeg reports that as a generic I/O error. This makes one handshake and sends no request.
    """
    if url.scheme not in _TLS_PORTS or tls.insecure:
        return None
    address = (url.host, url.port or _TLS_PORTS[url.scheme])
    try:
        with socket.create_connection(address, _HANDSHAKE_TIMEOUT) as connection:
            tls.create_ssl_context().wrap_socket(connection, server_hostname=url.host).close()
    except (OSError, ValueError, OverflowError) as error:
        return describe_certificate_error(error)
    return None
