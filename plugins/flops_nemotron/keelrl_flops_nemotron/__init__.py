"""keelrl's FLOPs formula for Nemotron-H."""
