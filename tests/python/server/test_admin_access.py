"""Who may use the admin routes, and when they exist."""

import subprocess

import pytest

RESET = "/reset_prefix_cache"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_admin_routes_exist_only_with_a_weights_folder(tiny):
    assert "--weights-folder" in tiny.post(RESET, None).error(404)["message"]
    assert tiny.get("/server_info?config_format=json").json()["vllm_config"]["weight_transfer_config"] is None


def test_an_api_key_is_no_admin_key(start_tiny, tmp_path):
    (tmp_path / "admin.txt").write_text("# the trainer\r\nroot\r\n")
    flags = ["--weights-folder", tmp_path, "--api-key", "user", "--admin-key-file", tmp_path / "admin.txt"]
    with start_tiny(*flags) as server:
        for path in [RESET, RESET + "/", RESET + "?reset_external=true"]:
            assert server.post(path, None).status == 401
            assert "admin key" in server.post(path, None, bearer("user")).error(403)["message"]
            assert server.post(path, None, bearer("root")).json() == {"success": True}
        assert [server.get("/v1/models", bearer(key)).status for key in ["user", "root", "other"]] == [200, 200, 401]


def test_an_admin_key_alone_leaves_generation_open(start_tiny, tmp_path):
    with start_tiny("--weights-folder", tmp_path, "--admin-key", "root") as server:
        assert server.get("/v1/models").status == 200
        assert server.post(RESET, None).status == 401
        assert server.post(RESET, None, bearer("root")).status == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weights-folder", ".", "--api-key", "user"], "needs --admin-key"),
        (["--weights-folder", ".", "--api-key", "same", "--admin-key", "same"], "must differ"),
        (["--admin-key", "root"], "--weights-folder"),
        (["--weights-folder", "absent"], "there is no folder absent"),
    ],
)
def test_unsafe_or_useless_flags_are_refused(pytestconfig, tiny_config, tmp_path, flags, message):
    program = pytestconfig.getoption("server_bin").resolve() / "lockstep"
    command = [program, "serve", tiny_config, "--format", "bf16", "--port", "0", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
