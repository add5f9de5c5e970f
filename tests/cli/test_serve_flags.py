import re
import subprocess
import sys

import openai
import pytest

from tests.support.engines import SMOL
from tests.support.servers import PACKHORSE, serve
from tests.support.tiny import random_prompt

PROMPT = random_prompt(40, seed=0)
HELLO = [{"role": "user", "content": "Hello"}]
BYTES_A_TOKEN = 2 * 2 * 2 * 12  # of tiny_moe in FP8: layers, keys and values, heads, width
POOL_OF_512 = ("--kv-cache-memory-bytes", 512 * BYTES_A_TOKEN + 100)


def scores(server):
    return server.complete(PROMPT, 0, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.fixture(scope="module")
def default_server(tiny_moe):
    with serve(tiny_moe, command=[sys.executable, "-X", "importtime", "-m", "packhorse"]) as server:
        yield server


def test_the_defaults(default_server):
    expected = {"weights": "int4", "kv_cache_dtype": "fp8", "kv_guard": "tags", "backend": "cpu", "max_model_len": 4096}
    info = default_server.info()
    assert {name: info[name] for name in expected} == expected
    assert [worker["pid"] for worker in info["workers"]] == [default_server.process.pid]
    assert default_server.url.startswith("http://127.0.0.1:")
    assert "shrinks" not in default_server.log()


def test_the_server_never_imports_torch_though_it_is_installed(default_server):
    reply = default_server.openai.chat.completions.create(
        model="", messages=HELLO, max_tokens=4, extra_body={"ignore_eos": True}
    )
    assert reply.usage.completion_tokens == 4
    packages = set(re.findall(r"^import time:.*\| +(\w+)", default_server.log(), re.MULTILINE))
    assert {"packhorse", "numpy", "tokenizers"} <= packages
    assert not packages & {"torch", "transformers", "triton"}


def test_a_context_that_does_not_fit_stops_start_up_and_both_remedies_work(tiny_moe):
    command = [*PACKHORSE, "serve", tiny_moe, "--port", 0, "--max-model-len", 513, *POOL_OF_512]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    advice = re.fullmatch(
        r"error: --max-model-len 513 does not fit: .* Use --max-model-len (\d+), or --kv-cache-memory-bytes (\d+)\.\n",
        result.stderr,
    )
    assert (int(advice[1]), int(advice[2])) == (512, 528 * BYTES_A_TOKEN)
    for length, pool in [(512, POOL_OF_512), (513, ("--kv-cache-memory-bytes", advice[2]))]:
        with serve(tiny_moe, "--max-model-len", length, *pool) as server:
            assert server.complete(PROMPT, length - 40, ignore_eos=True)["usage"]["total_tokens"] == length


def test_by_default_the_context_shrinks_to_the_pool_and_the_log_says_so(tiny_moe):
    with serve(tiny_moe, *POOL_OF_512) as server:
        assert "max_model_len shrinks from 4096 to 512" in server.log()
        assert server.info()["max_model_len"] == server.openai.models.list().data[0].max_model_len == 512
        assert server.complete(PROMPT, 472, ignore_eos=True)["usage"]["total_tokens"] == 512
        refused = server.post_completion(PROMPT, 473)
        assert refused.status_code == 400
        assert re.search("maximum context length is 512 .* 513", refused.json()["error"]["message"])


def test_the_same_bytes_hold_twice_the_tokens_in_fp8():
    tokens = {}
    for dtype in ("fp8", "bf16"):
        with serve(SMOL, "--weights", "bf16", "--kv-cache-dtype", dtype, "--kv-cache-memory-bytes", "64MiB") as server:
            tokens[dtype] = server.info()["kv_cache_tokens"]
    assert tokens["bf16"] == 2**26 // 23_040 // 16 * 16
    assert tokens["fp8"] >= 1.95 * tokens["bf16"]


def test_an_api_key_guards_all_but_health_and_is_never_shown(tiny_moe):
    with serve(tiny_moe, "--api-key", "s3cret", "--served-model-name", "pony") as server:
        with pytest.raises(openai.AuthenticationError):
            server.openai.chat.completions.create(model="pony", messages=HELLO)
        statuses = [server.http.get(path).status_code for path in ("/health", "/metrics", "/server_info", "/v1/models")]
        assert statuses == [200, 401, 401, 401]
        client = server.openai.with_options(api_key="s3cret")
        reply = client.chat.completions.create(model="pony", messages=HELLO, max_tokens=1)
        assert (reply.model, reply.usage.completion_tokens) == ("pony", 1)
        server.http.headers["authorization"] = "Bearer s3cret"
        assert server.info()["served_model_name"] == "pony"
        assert "s3cret" not in str(server.info()) + server.http.get("/metrics").text + server.log()


def test_the_guard_changes_no_answer(tiny_moe, default_server):
    with serve(tiny_moe, "--kv-guard", "off") as server:
        assert server.info()["kv_guard"] == "off"
        for _ in ("cold", "cached"):
            unguarded, guarded = (each.complete(PROMPT, 30, logprobs=2)["choices"] for each in (server, default_server))
            assert unguarded == guarded


def test_prefix_caching_can_be_turned_off(tiny_moe):
    with serve(tiny_moe, "--no-enable-prefix-caching") as server:
        assert [server.complete(PROMPT, 1)["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in "ab"] == [0, 0]


def test_the_reference_back_end_agrees_with_the_native_one(tiny_llama):
    results = {}
    for backend in ("reference", "cpu"):
        with serve(tiny_llama, "--backend", backend, "--weights", "bf16", "--kv-cache-dtype", "bf16") as server:
            assert server.info()["backend"] == backend
            results[backend] = scores(server)
    assert len(results["cpu"]) == 39
    assert results["reference"] == pytest.approx(results["cpu"], abs=0.005)
