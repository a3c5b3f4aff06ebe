"""A policy and a generator on one simulated GPU, with a look at both after every call of a worker."""

import random
import threading

import pytest
import torch

import keelrl
from keelrl import device
from keelrl.testing.oracle import Oracle
from keelrl.toolkit.clusters import hosting
from keelrl.toolkit.memory import DoesNotFit
from keelrl_dtensor.generator import HfGeneration, HfRolloutWorker
from keelrl_simulate import simulated_gpu
from tests.integration.refit_support import as_batch, logprob_error, prompts, take_step


class Greedy(HfRolloutWorker):
    """It has vLLM's habits: it starts with its cache in place, wakes in two stages, and can drop its weights."""

    holds = frozenset({"weights", "cache"})

    def discard_weights(self):
        for shard in self._worker.weight_shards():
            shard.data.fill_(torch.nan)
        return True

    def sleep(self):
        super().sleep()
        self.holds = frozenset()

    def wake(self, *, weights_only=False):
        super().wake(weights_only=weights_only)
        self.holds |= {"weights"} if weights_only else {"weights", "cache"}


class GreedyGeneration(HfGeneration):
    make_worker = staticmethod(Greedy)


@pytest.fixture(autouse=True)
def greedy():
    class Plugin:
        @keelrl.hookimpl
        def keelrl_generators(self):
            return {"greedy": GreedyGeneration}

    keelrl.register(plugin := Plugin())
    yield
    keelrl.unregister(plugin)


def start(folder, backend="dtensor", concurrent=False, **keys):
    generation = {"backend": "greedy", "max_new_tokens": 2, "concurrent": concurrent}
    return keelrl.load_backend(backend).from_pretrained(folder, generation=generation, precision="float32", **keys)


def is_resident(policy):
    tensors = [tensor for module in policy.workers.worker.modules() for tensor in module.parameters()]
    return any(device.is_accelerator(tensor) and tensor.untyped_storage().nbytes() for tensor in tensors)


def watch(policy, monkeypatch):
    """Return a list that gets what the generator holds, whenever a call ends with the policy on the device."""
    beside, invoke, generator = [], hosting.invoke, policy.generator.workers.worker

    def invoke_and_look(worker, method, kwargs):
        result = invoke(worker, method, kwargs)
        if method != "close" and is_resident(policy):
            beside.append(generator.holds)
        return result

    monkeypatch.setattr(hosting, "invoke", invoke_and_look)
    return beside


def test_no_sequence_of_calls_has_both_on_the_device(tiny, tmp_path, monkeypatch):
    rng, data = random.Random(0), prompts((5, 3))
    with simulated_gpu(), start(tiny("llama"), optimizer={"lr": 0.01}) as policy:
        beside = watch(policy, monkeypatch)
        policy_calls = [
            lambda: take_step(policy),
            lambda: policy.get_logprobs(data),
            lambda: policy.save_checkpoint(tmp_path / "saved", tmp_path / "saved"),
            lambda: policy.export_hf(tmp_path / f"export-{rng.random()}"),
            lambda: policy.calibrate_kv_scales(data),
            policy.prepare_weights_for_ipc,
            policy.prepare_for_training,
        ]
        generator_calls = [
            lambda: policy.generate(data),
            lambda: policy.generate(data, allow_stale=True),
            lambda: policy.generator.generate(data),
            lambda: policy.refit() and policy.generate(data),
        ]
        policy.generate(data)
        assert set(beside) <= {frozenset(), frozenset({"weights"})}
        for call in [rng.choice(rng.choice([policy_calls, generator_calls])) for _ in range(30)] + policy_calls[1:]:
            beside.clear()
            result = call()
            if call in policy_calls:
                assert not any(beside)
            else:
                assert not any("cache" in held for held in beside)
                assert result["logprobs"].isfinite().all()


@pytest.mark.slow
def test_megatron_saves_and_exports_with_the_generator_away(tiny, tmp_path):
    with start(tiny("llama"), "megatron") as policy:
        worker, generator, beside = policy.workers.worker, policy.generator.workers.worker, []

        def place(**where):
            if any(where.values()):
                beside.append(generator.holds)
            type(worker).place(worker, **where)

        worker.place = place
        for write in (policy.save_checkpoint, policy.export_hf):
            policy.generate(prompts((5,)))
            beside.clear()
            write(tmp_path / write.__name__)
            assert set(beside) == {frozenset()}


def test_training_pauses_open_requests_rather_than_run_beside_them(tiny):
    with start(tiny("llama"), max_memory_bytes=1 << 30) as policy:
        generator, beside, started = policy.generator.workers.worker, [], threading.Event()

        def loss(logprobs, _data, _rows, tokens):
            beside.append(generator.holds)
            return -logprobs.sum() / tokens, {}

        keys = {"min_new_tokens": 400, "max_new_tokens": 400, "on_tokens": lambda _: started.set()}
        request = policy.submit([5, 6, 7], **keys)
        assert started.wait(60)
        for _ in range(5):
            policy.train(prompts((5,)), loss)
        assert len(request.result(120).token_ids) == 400
        assert set(beside) == {frozenset()}


def test_discarded_weights_come_back_though_the_policy_has_not_changed(tiny):
    with start(tiny("llama")) as policy:
        first = policy.generate(prompts())
        policy.get_logprobs(prompts())
        assert policy.generator.version is None
        torch.testing.assert_close(policy.generate(prompts()), first, rtol=0, atol=0)
        assert logprob_error(first, Oracle(policy.config).logprobs(as_batch(first))) < 1e-4


def test_running_at_once_divides_the_memory_and_moves_nothing(tiny, monkeypatch):
    with simulated_gpu(memory=1 << 30), start(tiny("llama"), concurrent=True) as policy:
        plan = policy.memory_plan
        assert policy.generator.config.max_memory_bytes + plan.budget == plan.capacity.budget
        policy.generate(prompts((5,)))
        beside = watch(policy, monkeypatch)
        take_step(policy)
        policy.generate(prompts((5,)))
        assert is_resident(policy)
        assert set(beside) == {frozenset({"weights", "cache"})}


def test_a_pair_that_fits_only_by_turns_is_refused_at_once(tiny):
    with start(tiny("llama"), max_memory_bytes=1 << 30) as policy:
        room = policy.memory_plan.step_bytes + policy.memory_plan.generator_weights // 2
    start(tiny("llama"), max_memory_bytes=room).shutdown()
    with pytest.raises(DoesNotFit, match="max_staleness=0"):
        start(tiny("llama"), concurrent=True, max_memory_bytes=room)


def test_the_plan_counts_the_cast_copy_that_nixl_reads(tiny):
    def plan(transport):
        generation = {"backend": "hf", "precision": "bfloat16", "refit_transport": transport}
        keys = {"generation": generation, "generation_cluster": keelrl.LocalCluster(), "max_memory_bytes": 1 << 30}
        with keelrl.load_backend("dtensor").from_pretrained(tiny("llama"), **keys) as policy:
            return policy.memory_plan, policy.refit()

    (plain, _), (direct, report) = plan("ipc"), plan("nixl")
    assert plain.budget - direct.budget == report.direct_bytes[0] > 0
