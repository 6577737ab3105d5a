"""How this process reaches a bucket, for the cache and for data alike. It is all taken from the environment."""

import configparser
import contextlib
import http.client
import os
import re
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from headrace.errors import CacheError

AMAZON = "https://s3.amazonaws.com"
LOOKUP_SECONDS = 3
REGION_HEADER = "x-amz-bucket-region"
_ROLES = "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"


def settings() -> tuple[tuple[str, str], ...]:
    """A connection is made again when these change."""
    own = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")) or _is_proxy(item[0]))
    return tuple(sorted(own))


def _is_proxy(name: str) -> bool:
    return name.lower().endswith("_proxy")


def endpoint() -> str | None:
    given = (os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL") or "").rstrip("/")
    return given if "://" in given else f"https://{given}" if given else None


def proxy_for(url: str) -> str | None:
    """By `https_proxy`, `http_proxy` and `no_proxy`."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def region_of(bucket: str) -> str:
    """Buckets may lie in several regions, so the service is asked. It tells anyone, even as it refuses them."""
    stated = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    # China and GovCloud have buckets of their own, and a private network may reach only its own region.
    domain = "amazonaws.com.cn" if stated and stated.startswith("cn-") else "amazonaws.com"
    service = endpoint() or (f"https://s3.{stated}.{domain}" if stated else AMAZON)
    opener, named = urllib.request.build_opener(urllib.request.ProxyHandler(), _NoRedirects), ""
    try:
        with opener.open(urllib.request.Request(f"{service}/{bucket}", method="HEAD"), timeout=LOOKUP_SECONDS) as reply:
            named = reply.headers.get(REGION_HEADER, "")
    except urllib.error.HTTPError as refusal:
        named = refusal.headers.get(REGION_HEADER, "")
        refusal.close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        if service == AMAZON:  # a guess would be kept, and would fail every request
            raise OSError(f"NETWORK_CONNECTION: cannot ask {AMAZON} where the bucket is: {error}") from None
    return named if re.fullmatch(r"[\w-]+", named) else stated or "us-east-1"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        return None


def profile_keys() -> dict[str, str]:
    """The keys of the profile in ~/.aws/credentials, unless the environment gives some. Without any, a role is used."""
    if any(map(os.getenv, ("AWS_ACCESS_KEY_ID", *_ROLES))):
        return {}
    profiles, profile = configparser.RawConfigParser(strict=False), os.getenv("AWS_PROFILE")
    with contextlib.suppress(configparser.Error, UnicodeError):
        profiles.read(Path(os.getenv("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials").expanduser(), "utf-8-sig")
    names = "access_key_id", "secret_access_key", "session_token"
    keys = {name: own for name in names if (own := profiles.get(profile or "default", f"aws_{name}", fallback=""))}
    if not keys and (profile or os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() == "true"):
        lack = f"the profile {profile} has no keys" if profile else "AWS_EC2_METADATA_DISABLED rules out a role"
        raise CacheError(
            f"there are no credentials for the cache in S3, as {lack}; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY on every machine, or give each a role"
        )
    return keys
