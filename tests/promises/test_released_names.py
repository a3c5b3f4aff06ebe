"""What the release declared or documented still imports, with its methods and their arguments."""

import ast
import inspect
from importlib import import_module

import numpy as np
import pytest
import torch

DOCUMENTED = {
    "keelrl.distributed": "RNGConfig DistributedInitConfig torch_distributed_init get_rank_safe print_rank_0",
    "keelrl.flops.blocks": "attention latent_attention gated_mlp routed_experts shared_experts linear norm decoder",
    "keelrl.testing.flops": "check_flops_formula random_sizes",
    "keelrl.toolkit.attention": "TreeAttention AttentionOptions",
    "keelrl.toolkit.clusters.hosting": "make_alone",
    "keelrl.toolkit.context_parallel": "PackPart",
    "keelrl.toolkit.decoding": "TreeDecoder",
    "keelrl.toolkit.linear": "linear",
    "keelrl.toolkit.logprobs": "score_targets",
    "keelrl.toolkit.packing": "Pack",
    "keelrl.toolkit.passes": "start generate",
    "keelrl.toolkit.shards": "Shard",
    "keelrl.toolkit.stems": "StemKeys",
    "keelrl.toolkit.transforms": "ModelTransform",
    "keelrl.toolkit.worker": "PolicyWorker Placement",
}
"""Names that the released docs offer from modules with no `__all__`."""

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@pytest.fixture(scope="module")
def modules(released):
    """The statements of each released module."""
    found = {}
    for root in (released / "core", *(released / "plugins").iterdir()):
        for file in root.glob("keelrl*/**/*.py"):
            name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            found[name] = ast.parse(file.read_text()).body
    return found


def public_names(module, statements):
    declared = (
        node.value for node in statements if isinstance(node, ast.Assign) and "__all__" in ast.unparse(node)[:7]
    )
    return [*ast.literal_eval(next(declared, "()")), *DOCUMENTED.get(module, "").split()]


def definition(modules, module, name):
    """Follow re-exports to the released function or class. Return None for a constant or another library's name."""
    for node in modules.get(module, ()):
        if getattr(node, "name", None) == name:
            return node
        for inner in ast.walk(node):
            if isinstance(inner, ast.ImportFrom) and name in [alias.name for alias in inner.names]:
                return definition(modules, inner.module, name) if inner.module != module else None
    return None


def breaks(node, today, where):
    """Yield each way in which a call that `node` took would fail on `today`."""
    if isinstance(node, ast.ClassDef):
        for method in node.body:
            if isinstance(method, FUNCTIONS) and (method.name == "__init__" or not method.name.startswith("_")):
                if hasattr(today, method.name):
                    yield from breaks(method, getattr(today, method.name), f"{where}.{method.name}")
                else:
                    yield f"{where}.{method.name} is gone"
    elif isinstance(node, FUNCTIONS) and callable(today):
        signature, given = inspect.signature(today, follow_wrapped=False), node.args
        positional = [argument.arg for argument in given.posonlyargs + given.args][inspect.ismethod(today) :]
        keywords = [argument.arg for argument in given.kwonlyargs]
        needed = [key for key, default in zip(keywords, given.kw_defaults, strict=True) if default is None]
        calls = [(positional[: len(positional) - len(given.defaults)], needed), (positional, keywords)]
        # An abstract method is called by keelrl alone, and by position.
        if not given.posonlyargs and not getattr(today, "__isabstractmethod__", False):
            calls.append(((), positional + keywords))
        for arguments, keys in calls:
            try:
                signature.bind(*arguments, **dict.fromkeys(keys))
            except TypeError as error:
                yield f"{where}: {error}"


def test_every_public_name_takes_the_calls_that_it_took(modules):
    found, checked = [], 0
    for module, statements in modules.items():
        for name in public_names(module, statements):
            found += breaks(definition(modules, module, name), getattr(import_module(module), name), f"{module}.{name}")
            checked += 1
    assert checked > 150
    assert not found, "\n".join(found)


@pytest.mark.parametrize("today", [lambda a: None, lambda a, c=1: None, lambda a, b: None, lambda a, b=1, *, c: None])
def test_a_lost_renamed_or_newly_required_argument_is_found(today):
    [node] = ast.parse("def released(a, b=1): ...").body
    assert list(breaks(node, today, "released"))
    assert not list(breaks(node, lambda a, b=1, c=2: None, "released"))


def test_renamed_keywords_reach_their_arguments():
    from keelrl.toolkit.packing import Pack
    from keelrl.toolkit.stems import StemKeys

    keys = StemKeys(stem=[5, 6])
    keys.keep(0, torch.arange(3.0), torch.arange(3.0))
    assert keys.before(0, torch.tensor([9.0]), torch.tensor([9.0]))[0].tolist() == [0, 1, 9]
    rest = Pack.of([np.array([5, 6, 7])]).after(stem=Pack.of([np.array([5, 6])]))
    assert (rest.tokens.tolist(), rest.stem_length) == ([7], 2)
