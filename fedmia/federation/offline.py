"""Environment variables that restrict Flower and Ray to this machine and the current user."""

import os
import secrets
from pathlib import Path
from urllib.parse import urlsplit

OFFLINE_SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
RAY_TOKEN_ADVICE = "Provide its token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."


def get_ray_settings(address: str | None) -> dict[str, str]:
    """Return the variables for a process that starts Ray, or joins the cluster at `address`."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
    if address is None or str(parse_address(address)[0]).startswith(("127.", "localhost", "::1")):
        # Despite its name, this makes Ray bind to loopback and skip external address discovery.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # A cluster without authentication ignores the token.
    token = None if address is None else read_ray_token()
    if token:
        settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    return settings


def read_ray_token() -> str | None:
    """Return the user's Ray token, from Ray's three sources in Ray's order of precedence."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return path.read_text(encoding="utf-8").strip() if path.is_file() else None


def parse_address(address: str) -> tuple[str | None, int | None]:
    """Return the host and the port of `HOST:PORT` or `ray://HOST:PORT`."""
    url = urlsplit(address if "://" in address else f"//{address}")
    return url.hostname, url.port


def create_offline_environment(home: Path, ray_address: str | None = None) -> dict[str, str]:
    """Return the environment for a process that starts Flower's runtime or Ray.

    Args:
        home: An owner-only temporary directory, which becomes `HOME`.
        ray_address: The cluster to join. If `None`, a new Ray gets a new token, and stores its
            sockets, logs and spilled objects in `home`.
    """
    # Without this file Ray queries the cloud metadata services to detect its provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        **os.environ,
        **OFFLINE_SETTINGS,
        **get_ray_settings(ray_address),
        "HOME": str(home),
    }
    if ray_address is None:
        environment |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(home),
        }
    return environment
