import os
import signal
import subprocess
import sys

import openai
import pytest

from keelrl_train import train
from tests.agents.conftest import serving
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
