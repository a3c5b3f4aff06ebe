"""Programs and plugins that were written against the release run on today's code."""

import importlib
import sys

import pytest

from keelrl.compat.table import MODULES, NAMES
from tests.integration.test_docs import snippets
from tests.ranks import ROOT

DOCS = "algorithms backends checkpoints clusters data flops megatron plugins policy porting refit training transports"
PAGES = ["README.md", *(f"docs/{name}.md" for name in DOCS.split())]

PLUGINS = """
import keelrl, keelrl_checkpoint_ipc, keelrl_dtensor, keelrl_flops_llama, torch
from keelrl.testing import check_policy, tiny_model

for package in (keelrl, keelrl_checkpoint_ipc, keelrl_dtensor, keelrl_flops_llama):
    print(package.__file__)
Policy, model = keelrl.load_backend("dtensor"), tiny_model("llama", "model")
check_policy(Policy, model, scratch="scratch")

data = keelrl.BatchedDataDict.from_sequences([[5, 6, 7], [5, 6, 8, 9]])
keys = {"dtensor": {"lora": {"rank": 2}}, "optimizer": {"lr": 0.1}}
generation = {"backend": "hf", "refit_transport": "ipc", "max_new_tokens": 4, "min_new_tokens": 4}
with Policy.from_pretrained(model, generation=generation, **keys) as policy:
    before = policy.generate(data, greedy=True)["logprobs"]
    assert policy.train(data, lambda logprobs, data, rows, tokens: (-logprobs.sum() / tokens, {}))["total_flops"] > 0
    output = policy.generate(data, greedy=True)
    rows = {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}
    scored = policy.get_logprobs(rows)
    sampled = output["logprobs"] != 0
    torch.testing.assert_close(output["logprobs"][sampled], scored["logprobs"][sampled], atol=1e-4, rtol=0)
    assert not torch.allclose(before, output["logprobs"], atol=1e-2)
    policy.save_adapter("adapter")
"""


def test_every_released_page_with_python_is_listed(released):
    pages = [released / "README.md", *(released / "docs").glob("*.md")]
    assert {str(page.relative_to(released)) for page in pages if snippets(page)} <= set(PAGES)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_released_docs_run(page, released, python, tmp_path):
    blocks = snippets(released / page)
    runs_with_todays_docs = (ROOT / page).exists() and snippets(ROOT / page)[: len(blocks)] == blocks
    if "examples" in "".join(blocks) or not runs_with_todays_docs:
        (tmp_path / "examples").symlink_to(released / "examples")
        python("\n".join(blocks), tmp_path)


@pytest.mark.slow
def test_the_released_plugins_run(released, python, tmp_path):
    packages = [released / "plugins" / name for name in ("dtensor", "checkpoint_ipc", "flops_llama")]
    files = python(PLUGINS, tmp_path, packages).splitlines()[:4]
    assert [file.startswith(str(released)) for file in files] == [False, True, True, True]


def test_every_moved_module_leads_somewhere():
    for old, homes in MODULES.items():
        for name in (old, *homes.split()):
            importlib.import_module(name)
    from keelrl.toolkit.attention import PrefixKeys
    from keelrl.toolkit.stems import StemKeys

    assert StemKeys is PrefixKeys
    homes = {
        "Crew": "keelrl.toolkit.clusters.ray.crew",
        "stored_tensors": "keelrl_dtensor.tensors",
        "Audience": "keelrl.refit.planner",
        "Duty": "keelrl.refit.plan",
    }
    for old, module in homes.items():
        assert getattr(importlib.import_module(module), old).__name__ == NAMES[old]
        assert not hasattr(importlib.import_module(module), "VarlenLayout")
    with pytest.raises(ImportError, match="NoSuchName"):
        from keelrl.toolkit.stems import NoSuchName  # noqa: F401


def test_a_folder_left_behind_for_its_bytecode_hides_no_moved_module(tmp_path, monkeypatch):
    import keelrl_train

    (tmp_path / "readers" / "__pycache__").mkdir(parents=True)
    monkeypatch.setattr(keelrl_train, "__path__", [*keelrl_train.__path__, str(tmp_path)])
    monkeypatch.delitem(sys.modules, "keelrl_train.readers", raising=False)
    assert importlib.import_module("keelrl_train.readers").open_rows([{"prompt": "a"}])[0] == {"prompt": "a"}


def test_a_plain_module_can_export_lazily(tmp_path, monkeypatch):
    source = "from keelrl.lazy import lazy_exports\n__getattr__ = lazy_exports(__name__, {'sqrt': 'math'})"
    (tmp_path / "exports_lazily.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from exports_lazily import sqrt

    assert sqrt(9) == 3
