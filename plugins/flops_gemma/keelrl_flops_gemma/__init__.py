"""keelrl's FLOPs formulas for Gemma 1 to 4."""
