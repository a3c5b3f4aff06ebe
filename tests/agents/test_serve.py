import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import torch

from keelrl_train import train
from tests.agents.conftest import serving
from tests.lora.test_folders import saved_by_peft
from tests.train.support import digits


@pytest.mark.slow
def test_keelrl_serve_serves_a_checkpoint_as_its_run_exported_it(settings, random_model):
    policy = {"model_name": random_model, "optimizer": {"lr": 0.1}, "generation": {"max_new_tokens": 4}}
    keys = settings(policy=policy, reward=digits, checkpoint_every=1, samples_per_prompt=8)
    run = train(keys, data={"prompt_key": "question"}).output_dir

    def greedy(client, name):
        choice = client.completions.create(model=name, prompt="1", temperature=0, logprobs=0).choices[0]
        return choice.logprobs.token_logprobs

    with serving(str(run)) as trained, serving(random_model) as untrained:
        expected = greedy(trained.client, trained.endpoint.model)
        assert expected != pytest.approx(greedy(untrained.client, random_model), abs=0.01)

    command = [sys.executable, "-m", "keelrl", "serve", str(run / "checkpoints" / "step-000001"), "--port", "0"]
    with subprocess.Popen([*command, "--name", "mine"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert greedy(openai.OpenAI(base_url=url, api_key="none"), "mine") == pytest.approx(expected, abs=1e-4)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0

    environment = {name: value for name, value in os.environ.items() if name != "KEELRL_API_KEY"}
    refused = subprocess.run(
        [*command, "--host", "0.0.0.0"], capture_output=True, text=True, env=environment, timeout=60
    )
    assert refused.returncode != 0
    assert "needs a key" in refused.stderr


def test_an_adapter_folder_is_served_merged_into_its_base(random_model, tmp_path):
    merged, prompt = saved_by_peft(random_model, tmp_path), [5, 6, 7]
    with serving(tmp_path) as served:
        keys = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
        (choice,) = served.client.completions.create(model=served.endpoint.model, prompt=prompt, **keys).choices
    expected = merged(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    assert choice.logprobs.token_logprobs == pytest.approx([expected], abs=1e-4)


def test_a_server_takes_more_connections_than_the_soft_limit_on_files(random_model):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(list(Path("/proc/self/fd").iterdir())) + 50
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        with serving(random_model) as served, ExitStack() as open_connections:
            address = urlsplit(served.root).netloc
            for _ in range(room):
                connection = open_connections.enter_context(closing(HTTPConnection(address, timeout=60)))
                connection.request("GET", "/health")
                assert connection.getresponse().status == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
