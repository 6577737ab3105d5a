"""Users files for tests and benchmarks."""

import hashlib

import yaml


def token_of(name):
    return f"token-of-{name}"


def write_users(path, **roots):
    """Each user with their data roots. The one called `admin` is one."""
    digests = {name: hashlib.sha256(token_of(name).encode()).hexdigest() for name in roots}
    users = {
        name: {"token_sha256": digests[name], "data_roots": list(map(str, own)), "admin": name == "admin"}
        for name, own in roots.items()
    }
    path.write_text(yaml.safe_dump(users))
    return path
