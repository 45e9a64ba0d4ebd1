"""The gateway's address. Anyone who knows the secret segment of its URL can act as the agent."""

import hashlib
import secrets

import msgspec

HOST = "127.0.0.1"
HOOK_PATH = "hooks/claude"


class GatewayAddress(msgspec.Struct, frozen=True):
    port: int
    secret: str

    def __repr__(self) -> str:
        return f"Address(port={self.port})"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/{self.secret}"

    @property
    def proxy_credentials(self) -> str:
        """The proxy's USER:PASSWORD. It is a hash of the secret, because programs often print their proxy URL."""
        return "lever:" + hashlib.sha256(f"proxy {self.secret}".encode()).hexdigest()

    @property
    def proxy_url(self) -> str:
        return f"http://{self.proxy_credentials}@{HOST}:{self.port}"

    @property
    def aggregate_url(self) -> str:
        return f"{self.url}/mcp/"

    @property
    def hook_url(self) -> str:
        return f"{self.url}/{HOOK_PATH}"

    def get_tool_url(self, tool: str) -> str:
        return f"{self.url}/mcp/{tool}/"


def generate_secret() -> str:
    return f"lever-{secrets.token_urlsafe(32)}"
