"""`headrace token`: a token for a user, and their entry in the users file."""

import json
import os
import secrets
from pathlib import Path

import click

from headrace._transport.channels import read_token
from headrace.errors import UsageError
from headrace_server.coordinator.users_file import NAME, checked_root
from headrace_server.core.users import digest_of


@click.command()
@click.argument("name")
@click.option(
    "--data-root", metavar="PATH", multiple=True, help="A folder or URL that they may read under; repeatable."
)
@click.option("--admin", is_flag=True, help="Let them see every user's jobs.")
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="Where to write the token. If the file exists, its token is used. Default: NAME.token.",
)
def token(name: str, data_root: tuple[str, ...], admin: bool, token_file: Path | None) -> None:
    """Make a user's token, and print their entry for the file of `serve --users`."""
    if not NAME.fullmatch(name):
        raise UsageError("a user's name has 1 to 64 letters, digits and any of `. _ - @ +`; choose another")
    if not (data_root or admin):
        raise UsageError(f"{name} could read nothing; give --data-root, or --admin")
    roots, path = list(map(checked_root, data_root)), (token_file or Path(f"{name}.token")).expanduser()
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(f"hr_{secrets.token_urlsafe(32)}\n")  # not hex, so it cannot be pasted in place of its digest
        click.echo(f"The new token is in {path}. Give it to {name}; the server needs only its digest.", err=True)
    except FileExistsError:
        click.echo(f"This entry is for the token that is already in {path}.", err=True)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); choose another with --token-file") from None
    # The first line is empty, as the file that this is added to may lack its last line end.
    click.echo(f"\n{name}:\n  token_sha256: {digest_of(read_token(path)).hex()}")
    click.echo(f"  data_roots: {json.dumps(roots, ensure_ascii=False)}" + "\n  admin: true" * admin)
