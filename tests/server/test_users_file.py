"""The users file as people type it, and the command that writes its entries."""

import hashlib
import stat

import pytest

from headrace import UsageError
from headrace_server.coordinator.users_file import UsersFile, read_accounts
from headrace_server.core.settings import Settings, holder_of
from headrace_server.core.users import OPERATOR, User, Users
from tests.monitoring.support import run_command

ANA, BOB, EMPTY = (hashlib.sha256(token).hexdigest() for token in (b"ana's", b"bob's", b"\n"))
PLAIN = f"ana:\n  token_sha256: {ANA}\n  data_roots: [/data/ana]\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.replace(ANA, ANA.upper()).encode(),
        PLAIN.replace(ANA, f"['{ANA}', {BOB}]").encode(),
        PLAIN.replace(ANA, hashlib.sha256(b"ana's\n").hexdigest()).encode(),  # by `sha256sum ana.token`
        PLAIN.replace("[/data/ana]", "/data/ana").encode(),
        PLAIN.replace("[/data/ana]", "\n    - file:///data/ana  # hers\n  admin: No").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f'{{"ana": {{"token_sha256": "{ANA}", "data_roots": ["/data/ana"], "admin": false}}}}'.encode(),
    ],
)
def test_spellings_of_one_user(content):
    users = Users(read_accounts(content))
    assert users.find("ana's") == User("ana", ("/data/ana",))
    assert [users.find(token) for token in ("", "ana", ANA)] == [None] * 3


def test_text_that_yaml_would_take_for_numbers_stays_text():
    digest = "0" * 60 + "1e10"
    assert read_accounts(f"007: {{token_sha256: {digest}, admin: true}}".encode()) == {
        bytes.fromhex(digest): User("007", admin=True)
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + PLAIN.replace("ana:", "bob:").replace(ANA, ANA.upper()), "line 5: bob has the same token as ana"),
        (PLAIN + PLAIN.replace(ANA, BOB), "line 4: this repeats a key"),
        (PLAIN.replace("/data/ana", "data/ana"), "line 3: the data root 'data/ana' is not a full path"),
        (PLAIN.replace("/data/ana", "~/ana"), "not a full path"),
        (PLAIN.replace("/data/ana", "''"), "not a full path"),
        (PLAIN.replace("/data/ana", "/data/ana/*"), "not one folder"),
        (PLAIN.replace("[/data/ana]", "/data/ana, /data/public"), "not one folder"),
        (PLAIN.replace("[/data/ana]", "/data/ana s3://public"), "not one folder"),
        (PLAIN.replace("/data/ana", "ftp://host/ana"), "ftp:// cannot be read"),
        (PLAIN.replace("data_roots", "data_root"), "unknown key `data_root`; did you mean `data_roots`"),
        (PLAIN.replace(f"token_sha256: {ANA}", "token: hunter2"), "unknown key `token`; did you mean `token_sha256`"),
        (PLAIN.replace(ANA, "hunter2"), "line 2: `token_sha256` is the 64 hex digits"),
        (PLAIN.replace(ANA, EMPTY), "SHA-256 of an empty token"),
        (PLAIN.replace(ANA, ""), "ana has no `token_sha256`"),
        (PLAIN.replace("  data_roots: [/data/ana]\n", ""), "ana has no `data_roots`"),
        (PLAIN + "admin: true\n", "line 4: `admin` belongs to a user"),
        (PLAIN + "  admin: maybe\n", "`admin` is true or false"),
        (PLAIN.replace("ana:", "a/b:"), "a user's name has"),
        (PLAIN.replace("  token", "\ttoken").replace(ANA, "hunter2"), "line 2 is not valid YAML"),
        ("ana: hunter2", "line 1: expected keys with their values"),
        ("- " + PLAIN.replace("\n  ", "\n    "), "expected keys with their values"),
        ("# nobody yet\n", "it is empty"),
        ("[" * 5000, "it is not"),
    ],
)
def test_a_fault_is_named_and_no_token_is_quoted(text, message):
    with pytest.raises(UsageError, match=message.replace("*", r"\*")) as refusal:
        read_accounts(text.encode())
    assert "hunter2" not in str(refusal.value) and ANA not in str(refusal.value)


def test_a_file_counts_once_it_stands_still_and_a_missing_one_changes_nothing(tmp_path, caplog):
    (path := tmp_path / "users.yaml").write_text(PLAIN)
    watched = UsersFile(path, users := Users(), {})
    assert "the data root '/data/ana' of ana does not exist" in caplog.text
    path.write_text(PLAIN.replace("[/data/ana]\n", "/data"))  # half written
    watched.refresh()
    assert users.find("ana's").data_roots == ("/data/ana",)
    path.unlink()
    for _ in range(4):
        watched.refresh()
    assert users.find("ana's") and "cannot be read" in users.problem and caplog.text.count("last good file") == 1
    path.write_text("{}")
    watched.refresh()
    watched.refresh()
    assert (users.find("ana's"), users.find(""), users.problem) == (None, None, "")


def test_a_token_file_works_beside_the_users(tmp_path):
    (tmp_path / "users.yaml").write_text(PLAIN)
    (token := tmp_path / "token").write_text("bob's")
    UsersFile(tmp_path / "users.yaml", users := holder_of(token), users.accounts)
    assert (users.find("bob's"), users.find("ana's").name) == (OPERATOR, "ana")
    token.write_text("ana's")
    with pytest.raises(UsageError, match="ana has the token of --token-file"):
        UsersFile(tmp_path / "users.yaml", users := holder_of(token), users.accounts)


def test_users_stand_in_for_a_token_file_and_rule_out_a_public_status(tmp_path):
    assert Settings(host="0.0.0.0", insecure=True, users=tmp_path).listening()
    with pytest.raises(UsageError, match="--status-token-file"):
        Settings(users=tmp_path, public_status=True).listening()


def test_the_command_makes_a_token_and_its_entry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = run_command("token", "bob", "--data-root", "/data/b: ob", "--data-root", "s3://bucket/bob")
    users = Users(read_accounts((PLAIN.strip() + entry + run_command("token", "admin", "--admin")).encode()))
    tokens = {name: (tmp_path / f"{name}.token").read_text().strip() for name in ("bob", "admin")}
    assert users.find(tokens["bob"]) == User("bob", ("/data/b: ob", "s3://bucket/bob"))
    assert users.find(tokens["admin"]) == User("admin", admin=True) and tokens["bob"] not in entry
    assert stat.S_IMODE((tmp_path / "bob.token").stat().st_mode) == 0o600
    assert run_command("token", "bob", "--data-root", "/data/b: ob", "--data-root", "s3://bucket/bob") == entry
    with pytest.raises(UsageError, match="not a full path"):
        run_command("token", "cy", "--data-root", "cy")
    assert not (tmp_path / "cy.token").exists()
