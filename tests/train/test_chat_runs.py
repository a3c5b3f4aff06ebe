"""Templates, stop tokens and markers, through whole runs."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from keelrl import ConfigError, DataError
from keelrl_train import Feedback, evaluate, load_config, train
from keelrl_train.loop import prepare
from tests.train.chats import FOLDER, source, tokenizer_for

QUESTION = [{"role": "user", "content": "Name a colour."}]


def write_base_model(folder, name):
    """It has the markers of a template, but not the template, and stops at its EOS alone."""
    tokenizer = tokenizer_for(source(name))
    tokenizer.chat_template = None
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def teach(tmp_path, name, reply, template):
    policy = {"model_name": write_base_model(tmp_path / "base", name), "chat_template": template}
    rows = [{"prompt": QUESTION, "answer": reply}]
    return {
        "algorithm": "sft",
        "policy": policy | {"optimizer": {"lr": 2e-2}, "generation": {"max_new_tokens": 40}},
        "data": {"train": rows, "eval": rows},
        "reward": "exact",
        "steps": 40,
        "prompts_per_step": 1,
        "checkpoint_every": None,
        "output_dir": tmp_path / "run",
    }


def test_the_sampler_and_the_export_have_the_given_template_and_stop_where_it_ends_a_reply(tmp_path):
    keys = teach(tmp_path, "qwen2_5", "Red.", FOLDER / "qwen2_5.jinja")
    result = train(keys)
    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    wanted = tokenizer.encode("Red.<|im_end|>", add_special_tokens=False)
    assert tokenizer.chat_template == source("qwen2_5")
    assert (result.metrics[-1]["eval_reward"], result.metrics[-1]["eval_response_length"]) == (1, len(wanted))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    output = AutoModelForCausalLM.from_pretrained(result.model_dir).generate(prompt, max_new_tokens=20)
    assert output[0, prompt.shape[1] :].tolist() == wanted
    assert evaluate(result.output_dir, source=keys["data"]["eval"])["reward"] == 1
    with pytest.raises(ConfigError, match="in memory"):
        evaluate(result.output_dir)

    with pytest.raises(DataError, match=r"no chat template: set policy\.chat_template"):
        prepare(load_config(keys, policy={"chat_template": None}))
    with pytest.raises(ConfigError, match="'chatml' is no template, and no file"):
        prepare(load_config(keys, policy={"chat_template": "chatml"}))


def test_an_environment_and_a_reward_can_read_markers(tmp_path):
    written, seen = "<|tool_call>call:f{}<tool_call|>", {}

    class Watcher:
        def reset(self, row):
            return row["prompt"]

        def step(self, reply):
            seen["step"] = reply
            return Feedback(done=True)

    def watch(completions, raw_completions):
        seen.update(plain=completions[0], raw=raw_completions[0])
        return [0.0]

    train(teach(tmp_path, "gemma4", written, source("gemma4")), reward=watch, environment=Watcher)
    assert seen == {"step": written, "raw": written, "plain": "call:f{}"}
