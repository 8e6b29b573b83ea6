"""What keeps one client's cached prompts, draft tokens and recorded prompts from another's."""

import hashlib
import ipaddress
from dataclasses import dataclass, field


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()[:32]


def ip_address_in(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@dataclass(frozen=True)
class ClientScope:
    """A client's key, or without one its address, and the `cache_salt` that it sent.

    Conversations and usage history are stored under the two names below, so neither may change.
    """

    key_digest: str = ""
    address: str = "127.0.0.1"
    """Behind a proxy, it also holds what the proxy says of its client."""
    site: str = ""
    """The name that the server was called by, unless it is the machine's own. A site that points
    its name at the server can call it through a client's browser, from that client's address."""
    salt: str = field(default="", repr=False)

    @property
    def is_local(self) -> bool:
        address = ip_address_in(self.address)
        return bool(address and address.is_loopback and not self.site)

    @property
    def owner(self) -> str:
        """Requests share text only if this is the same. It is fit for a folder's name."""
        client = self.key_digest
        if not (client or self.is_local):
            client = digest(f"address {self.address}\n{self.site}".encode())
        return digest(f"salt {client} {self.salt}".encode()) if self.salt else client

    @property
    def history_name(self) -> str:
        """Its name in the usage history. Two machines with one key each have their own."""
        name = f"{self.key_digest} {self.address}"
        return digest((f"{name} {self.salt}" if self.salt else name).encode())[:8]
