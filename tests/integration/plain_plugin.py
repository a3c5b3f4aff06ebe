"""A backend and a generator that know only the declared interfaces: plain transformers, and no toolkit."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

import keelrl


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logprobs_of(model, data, temperature):
    ids = data["input_ids"]
    predictions = (model(input_ids=ids).logits[:, :-1] / temperature).log_softmax(-1)
    logprobs = pad(predictions.gather(2, ids[:, 1:, None])[..., 0], (1, 0))
    return logprobs * (torch.arange(ids.shape[1]) < data["input_lengths"][:, None])


@torch.no_grad()
def sample(model, options, data, greedy):
    rows = []
    for ids, length, seed in zip(data["input_ids"], data["input_lengths"], data["seeds"].tolist(), strict=True):
        ids, logprobs, random = ids[:length].tolist(), [0.0] * length, torch.Generator().manual_seed(seed)
        for _ in range(options.max_new_tokens):
            choices = (model(input_ids=torch.tensor([ids])).logits[0, -1] / options.temperature).log_softmax(-1)
            ids.append(int(choices.argmax() if greedy else choices.exp().multinomial(1, generator=random)))
            logprobs.append(float(choices[ids[-1]]))
            if ids[-1] == model.config.eos_token_id:
                break
        row = {"output_ids": ids, "logprobs": logprobs, "truncated": ids[-1] != model.config.eos_token_id}
        row |= {"generation_lengths": len(ids) - int(length), "unpadded_sequence_lengths": len(ids)}
        rows.append({key: torch.tensor([value]) for key, value in row.items()})
    return keelrl.BatchedDataDict.from_batches(rows)


class Backend(keelrl.PolicyInterface):
    """It takes plain SGD steps, and cannot sample."""

    def __init__(
        self,
        cluster,
        config,
        tokenizer=None,
        init_optimizer=True,
        weights_path=None,
        optimizer_path=None,
        init_reference_model=True,
    ):
        self.settings, self.text, self.model = config, tokenizer, load(config.model_name)
        self.reference = copy.deepcopy(self.model)
        if weights_path is not None:
            self.model.load_state_dict(load_file(Path(weights_path) / "mine.safetensors"))

    @torch.no_grad()
    def get_logprobs(self, data):
        return {"logprobs": logprobs_of(self.model, data, self.settings.generation.temperature)}

    @torch.no_grad()
    def get_reference_policy_logprobs(self, data, micro_batch_size=None):
        logprobs = logprobs_of(self.reference, data, self.settings.generation.temperature)
        return {"logprobs": logprobs, "reference_logprobs": logprobs}

    def train(self, data, loss_fn, eval_mode=False, gbs=None, mbs=None):
        data = keelrl.BatchedDataDict({"sample_mask": torch.ones(len(data["input_ids"])), **data})
        mask = data["token_mask"] * data["sample_mask"][:, None]
        logprobs = logprobs_of(self.model, data, getattr(loss_fn, "temperature", self.settings.generation.temperature))
        loss, metrics = loss_fn(logprobs * mask, data, data["sample_mask"].sum(), mask.sum())
        self.model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm)
        if not eval_mode:
            torch.optim.SGD(self.model.parameters(), self.settings.optimizer.lr).step()
        metrics = {name: [float(torch.as_tensor(value).detach())] for name, value in metrics.items()}
        return {"loss": loss.detach()[None], "grad_norm": float(norm), "all_mb_metrics": metrics}

    def save_checkpoint(self, weights_path, optimizer_path=None, tokenizer_path=None):
        Path(weights_path).mkdir(parents=True, exist_ok=True)
        save_file(self.model.state_dict(), Path(weights_path) / "mine.safetensors")

    def export_hf(self, path):
        self.model.save_pretrained(path)
        self.text.save_pretrained(path)

    def shutdown(self):
        return True


class SamplingBackend(Backend, keelrl.GenerationInterface):
    def generate(self, data, greedy=False):
        return sample(self.model, self.settings.generation, data, greedy)


class Generator(keelrl.GenerationInterface):
    def __init__(self, cluster, config, tokenizer=None):
        self.options, self.model = config.generation, load(config.model_name)

    def generate(self, data, greedy=False):
        return sample(self.model, self.options, data, greedy)

    def shutdown(self):
        return True


class ReloadingGenerator(Generator):
    def load_weights(self, folder):
        self.model = load(folder)
        return True


@keelrl.hookimpl
def keelrl_policy_backends():
    return {"plain": Backend, "sampling": SamplingBackend}


@keelrl.hookimpl
def keelrl_generators():
    return {"simple": Generator, "reloading": ReloadingGenerator}
