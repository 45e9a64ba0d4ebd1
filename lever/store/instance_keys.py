"""An instance's keys: generated once, stored in one private file, and never replaced by lever."""

import json
import secrets
from dataclasses import dataclass, field

from lever.auth.pki.certificate_authority import CertificateAuthority
from lever.common.files import write_atomic
from lever.store.database import RESTORE_HINT, StoreError, open_database
from lever.store.state_paths import StatePaths

_KEY_BYTES = 32


@dataclass(frozen=True, slots=True)
class InstanceKeys:
    authority: CertificateAuthority
    token_key: bytes = field(repr=False)  # Ed25519, signs tokens
    state_signing_key: bytes = field(repr=False)  # for HMACs


def load_keys(state_paths: StatePaths, instance: str, now: float) -> InstanceKeys:
    """Load the keys, generating them on first use. The caller must hold the instance lock."""
    try:
        if not state_paths.keys.exists():
            # The store comes first, so that keys without a store always mean that it was lost.
            open_database(state_paths).close()
            write_atomic(state_paths.keys, _generate_keys(instance, now))
        return _parse_keys(state_paths.keys.read_bytes())
    except OSError as error:
        raise StoreError(
            f"cannot use {state_paths.keys}: {error.strerror}",
            "Check that you own the file and that its disk has free space.",
        ) from error
    except ValueError:
        # Not chained: a parser's error may quote the keys.
        raise StoreError(f"{state_paths.keys} is corrupt", RESTORE_HINT) from None


def _generate_keys(instance: str, now: float) -> bytes:
    authority = CertificateAuthority.create(instance, now)
    fields = {
        "ca_key": authority.key_pem.decode(),
        "ca_cert": authority.cert_pem,
        "token_key": secrets.token_hex(_KEY_BYTES),
        "seal_key": secrets.token_hex(_KEY_BYTES),
    }
    return json.dumps(fields, indent=2).encode()


def _parse_keys(data: bytes) -> InstanceKeys:
    match json.loads(data):
        case {
            "ca_key": str(ca_key),
            "ca_cert": str(ca_cert),
            "token_key": str(token_key_hex),
            "seal_key": str(signing_key_hex),
        }:
            keys = InstanceKeys(
                CertificateAuthority(ca_key.encode(), ca_cert),
                bytes.fromhex(token_key_hex),
                bytes.fromhex(signing_key_hex),
            )
            if len(keys.token_key) == len(keys.state_signing_key) == _KEY_BYTES:
                return keys
    raise ValueError("a key is missing or has the wrong size")
