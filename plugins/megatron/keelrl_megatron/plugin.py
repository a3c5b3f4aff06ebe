"""What this plugin offers, at keelrl's hooks and at two of its own."""

from keelrl import hookimpl


@hookimpl
def keelrl_hookspecs() -> dict[str, str]:
    return {"megatron": "keelrl_megatron.hookspecs:MegatronHooks"}


@hookimpl
def keelrl_policy_backends() -> dict[str, str]:
    return {"megatron": "keelrl_megatron.backend.policy:MegatronPolicy"}


@hookimpl
def keelrl_config_sections() -> dict[str, str]:
    return {"megatron": "keelrl_megatron.config:MegatronConfig"}


@hookimpl
def keelrl_megatron_families() -> dict[str, str]:
    model_types = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
    return {model_type: f"keelrl_megatron.families.builtin:{model_type.upper()}" for model_type in model_types}


@hookimpl
def keelrl_megatron_support() -> dict[str, str]:
    return {
        "prepare_megatron": "keelrl_megatron.compat:prepare_megatron",
        "layer_spec": "keelrl_megatron.model.spec:layer_spec",
    }
