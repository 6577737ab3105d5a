"""What a user sees while a loader waits."""

import io
import itertools
import socket
import sys

import pytest

import headrace
from headrace._runtime.progress import LOG_SECONDS, QUIET_SECONDS, ProgressBar
from headrace._transport.tuning import Tuning
from headrace_proto.v1 import headrace_pb2 as pb


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_at(times, stage):
    show = ProgressBar(shown=True, clock=iter(times).__next__)
    for done in range(len(times)):
        show(pb.Progress(stage=stage, done=done, total=9))
    show(None)


def test_a_pipe_gets_a_line_now_and_then(capsys):
    show_at([0, QUIET_SECONDS, QUIET_SECONDS + 1, QUIET_SECONDS + LOG_SECONDS], "preparing")
    assert capsys.readouterr().err == "headrace: preparing (1 of 9)\nheadrace: preparing (3 of 9)\n"


def test_a_terminal_gets_a_bar_that_a_name_cannot_steer(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    show_at([0, QUIET_SECONDS], "preparing [/red]\a")
    assert r"headrace: preparing [/red]\x07" in terminal.getvalue() and "11%" in terminal.getvalue()
    assert sys.stderr is terminal


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 10), (600, 600)])
def test_a_server_that_never_answers_is_given_up_on(timeout, seconds):
    tuning = Tuning(clock=itertools.count(step=seconds / 4).__next__)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{silent.getsockname()[1]}"
        loader = headrace.Loader(
            {"sources": "rows", "batch": {"max_rows": 1}}, server=server, timeout=timeout, _tuning=tuning
        )
        with pytest.raises(headrace.UnavailableError, match=f"no progress from the server at {server} in {seconds} s"):
            len(loader)
