"""SIGTERM and SIGINT end every command, also as PID 1, where the kernel drops signals that have no handler."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import PROGRAM

AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize("pid_1", [False, True])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["pull"], ["run", "Hello"]], ids=lambda words: words[0])
def test_a_signal_ends_a_download(tmp_path, command, stop, pid_1):
    if pid_1 and subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make a PID namespace")
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        process = subprocess.Popen(
            [*AS_PID_1 * pid_1, PROGRAM, command[0], "hf:owner/model", *command[1:]],
            env={
                "PATH": os.environ["PATH"],
                "HF_HOME": tmp_path,
                "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            },
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            with silent_hub.accept()[0]:
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
                os.kill(int(children.read_text()) if pid_1 else process.pid, stop)
                assert process.wait(30) == (128 + stop if pid_1 else -stop)
        finally:
            process.kill()
