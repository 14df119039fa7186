"""Translates the security settings of Kafka's Java client, as far as Python can follow them."""

from __future__ import annotations

import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from py4j.protocol import Py4JError

from streamfit_connectors.kafka.credentials import Credentials, certificates_from, key_from, read_file
from streamfit_connectors.kafka.errors import KafkaSetupError
from streamfit_connectors.kafka.secrecy import Secret

_JAAS_OPTION = re.compile(r"""([\w.-]+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""")
_JAAS_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


def credentials_from_java(config: Mapping[str, str], jvm: Any) -> Credentials:
    """Raises KafkaSetupError with the reason when it cannot. The JVM opens JKS and PKCS12 stores."""
    protocol = config.get("security.protocol", "PLAINTEXT").strip().upper()
    tls = protocol.endswith("SSL")
    mechanism, username, password = _login(config) if protocol.startswith("SASL") else (None, None, None)
    try:
        ca = _trusted(config, jvm) if tls else None
        certificate, key = _identity(config, jvm) if tls else (None, None)
    except Py4JError:
        raise KafkaSetupError("The stream's key store or trust store cannot be opened on the driver.") from None
    return Credentials(
        tls=tls,
        check_hostname=bool(config.get("ssl.endpoint.identification.algorithm", "https").strip()),
        ca=ca,
        certificate=certificate,
        key=key,
        mechanism=mechanism,
        username=username,
        password=password,
    )


def _login(config: Mapping[str, str]) -> tuple[str, str, Secret]:
    mechanism = config.get("sasl.mechanism", "GSSAPI").strip()
    if mechanism not in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"):
        raise KafkaSetupError(f"The stream logs in with {mechanism}; lag needs PLAIN or SCRAM.")
    options = {
        name: re.sub(r"\\(.)", lambda escape: _JAAS_ESCAPES.get(escape[1], escape[1]), double or single) or bare
        for name, double, single, bare in _JAAS_OPTION.findall(config.get("sasl.jaas.config", ""))
    }
    if not (options.get("username") and options.get("password")) or options.get("tokenauth") == "true":
        raise KafkaSetupError("The stream's kafka.sasl.jaas.config option has no user's name and password.")
    return mechanism, options["username"], Secret(options["password"])


def _trusted(config: Mapping[str, str], jvm: Any) -> str | None:
    if pem := _pem(config, "truststore", "certificates"):
        return certificates_from(pem, "the stream's trust store")
    if "ssl.truststore.location" not in config:
        return None
    store, aliases = _open_store(config, "truststore", jvm)
    return "".join(_certificate_pem(store.getCertificate(alias)) for alias in aliases)


def _identity(config: Mapping[str, str], jvm: Any) -> tuple[str | None, Secret | None]:
    """The client's certificate chain and key."""
    place = "the stream's key store"
    password = config.get("ssl.key.password")
    if (chain := _pem(config, "keystore", "certificate.chain")) and (key := _pem(config, "keystore", "key")):
        certificate = certificates_from(chain, place)
        return certificate, key_from(key, password, certificate, place)
    if "ssl.keystore.location" not in config:
        return None, None
    store, aliases = _open_store(config, "keystore", jvm)
    for alias in filter(store.isKeyEntry, aliases):
        certificate = "".join(map(_certificate_pem, store.getCertificateChain(alias)))
        entry = store.getKey(alias, _characters(password or config.get("ssl.keystore.password"), jvm))
        key = serialization.load_der_private_key(_encoded(entry, jvm), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return certificate, Secret(key.decode())
    return None, None


def _pem(config: Mapping[str, str], store: str, part: str) -> bytes | None:
    if inline := config.get(f"ssl.{store}.{part}"):
        # Java accepts PEM that was squeezed onto one line.
        blocks = re.findall(r"(-----BEGIN [^-]+-----)([^-]+)(-----END [^-]+-----)", inline)
        return "".join("\n".join([begin, *body.split(), end, ""]) for begin, body, end in blocks).encode()
    location = config.get(f"ssl.{store}.location")
    if location and config.get(f"ssl.{store}.type", "").upper() == "PEM":
        return read_file(Path(location), f"kafka.ssl.{store}.location")
    return None


def _open_store(config: Mapping[str, str], store: str, jvm: Any) -> tuple[Any, list[str]]:
    file = jvm.java.io.File(config[f"ssl.{store}.location"])
    opened = jvm.java.security.KeyStore.getInstance(file, _characters(config.get(f"ssl.{store}.password"), jvm))
    return opened, list(jvm.java.util.Collections.list(opened.aliases()))


def _characters(text: str | None, jvm: Any) -> Any:
    """A Java char[]. Py4J would turn a Java string straight back into a Python one."""
    if text is None:
        return None
    writer = jvm.java.io.CharArrayWriter()
    writer.write(text)
    return writer.toCharArray()


def _encoded(key: Any, jvm: Any) -> bytes:
    """Calls through the interface, because Java hides the key's own class from Py4J."""
    method = jvm.java.lang.Class.forName("java.security.Key").getMethod("getEncoded", None)
    return bytes(method.invoke(key, None))


def _certificate_pem(certificate: Any) -> str:
    return ssl.DER_cert_to_PEM_cert(bytes(certificate.getEncoded()))
