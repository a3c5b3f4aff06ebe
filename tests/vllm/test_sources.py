"""Models that vLLM does not load as the policy does: adapters, and multimodal wrappers."""

import pytest
import torch

import keelrl
from keelrl import RefitError
from keelrl_vllm import compat
from tests.dtensor.published import logprobs_of, write_wrapper
from tests.integration.refit_support import as_batch, logprob_error, prompts
from tests.lora.test_folders import saved_by_peft


def test_a_wrappers_language_model_is_named_as_in_the_wrapper(tmp_path):
    """vLLM's wrappers need torchvision, so `make gpu-check` runs those. transformers nests Llama 4 in the same way."""
    wrapper = write_wrapper("llama4", tmp_path)
    with keelrl.load_backend("dtensor").from_pretrained(tmp_path, init_optimizer=False) as policy:
        names = list(policy.prepare_weights_for_ipc())
    whole = wrapper.state_dict()
    assert set(compat.names_in(wrapper, names).values()) == {name for name in whole if name.startswith("language_")}
    assert list(compat.names_in(wrapper, whole).values()) == list(whole)
    assert list(compat.names_in(wrapper.language_model, names).values()) == names


def test_vllm_alone_refuses_to_sample_from_an_adapters_bare_base(tiny, tmp_path):
    class Unstarted(keelrl.load_generator("vllm")):
        make_worker = staticmethod(lambda _setup: torch.nn.Module())  # The refusal comes before any worker is asked.

    saved_by_peft(tiny("llama"), tmp_path)
    generator = Unstarted(None, {"model_name": tmp_path})
    with pytest.raises(RefitError, match=r"cannot read the adapter.*merged export"):
        generator.generate(prompts())
    with pytest.raises(RefitError, match="cannot read the adapter"):
        generator.submit([5, 6]).result(60)
    generator.shutdown()


@pytest.mark.acceptance
def test_a_policy_sends_vllm_the_merged_adapter_before_it_samples(tiny, tmp_path):
    merged = saved_by_peft(tiny("llama", head_dim=32), tmp_path)
    with keelrl.RayVirtualCluster([1]) as cluster:
        keys = {"generation": {"backend": "vllm", "max_new_tokens": 4}, "generation_cluster": cluster}
        with keelrl.load_backend("dtensor").from_pretrained(tmp_path, lora={"rank": 4}, **keys) as policy:
            output = policy.generate(prompts(), allow_stale=True)
    assert logprob_error(output, logprobs_of(merged, as_batch(output))) < 1e-4
