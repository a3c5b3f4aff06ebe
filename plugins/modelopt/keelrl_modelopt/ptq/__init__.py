"""Post-training quantization, and ModelOpt's export format."""
