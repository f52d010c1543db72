import json

import pytest

from .harness import AGENT_TEMPLATE, REAL_TEMPLATES, ScriptedServer, Server

TINY_HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25},
}


@pytest.fixture(scope="session")
def start_scripted(pytestconfig, tmp_path_factory):
    program = pytestconfig.getoption("server_bin") / "scripted_server"

    def start(template=AGENT_TEMPLATE, **settings):
        if template.parent == REAL_TEMPLATES and not REAL_TEMPLATES.exists():
            pytest.skip(f"{template.name} is not beside this checkout")
        return ScriptedServer(program, tmp_path_factory.mktemp("scripted"), template, **settings)

    return start


@pytest.fixture(scope="session")
def server(start_scripted):
    with start_scripted() as running:
        yield running


@pytest.fixture(scope="session", params=[AGENT_TEMPLATE, REAL_TEMPLATES / "Qwen3.5-4B.jinja"], ids=["own", "qwen3.5"])
def templated(request, start_scripted):
    """For cases that depend on the chat template, and so are worth running on a real one too."""
    with start_scripted(template=request.param) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "tiny.json"
    config.write_text(json.dumps(TINY_HYBRID))
    return config


@pytest.fixture(scope="session")
def start_lockstep(pytestconfig, tmp_path_factory):
    def start(*arguments, device="cpu"):
        command = [pytestconfig.getoption("server_bin") / "lockstep", "serve", "--port", 0, "--threads", 1]
        return Server([*command, "--device", device, *arguments], tmp_path_factory.mktemp("lockstep"))

    return start


@pytest.fixture(scope="session")
def real(start_lockstep, real_model):
    with start_lockstep(real_model, "--context", 1024, "--max-sequences", 16) as running:
        yield running


@pytest.fixture(scope="session")
def start_tiny(start_lockstep, tiny_config):
    """Serves a hybrid twin of two small layers."""
    return lambda *flags: start_lockstep(tiny_config, "--format", "bf16", *flags)


@pytest.fixture(scope="session")
def tiny(start_tiny):
    with start_tiny("--max-sequences", 256) as running:
        yield running
