"""keelrl's FLOPs formulas for Qwen2, Qwen3, Qwen3-Next, Qwen3.5 and their mixtures of experts."""
