"""A certificate authority for tests."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name, self._key = folder, name, ec.generate_private_key(ec.SECP256R1())
        self.path = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name):
        """The paths of a certificate and its key."""
        key, key_path = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{self._name}-{name}.key"
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
        return self._sign(name, key, x509.SubjectAlternativeName([x509.DNSName(name)])), key_path

    def _sign(self, name, key, extension):
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (self._name, name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        path = self._folder / f"{self._name}-{name}.pem"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path
