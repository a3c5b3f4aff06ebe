"""keelrl's FLOPs formula for gpt-oss."""
