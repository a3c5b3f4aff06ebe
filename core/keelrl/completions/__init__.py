"""What `submit` returns, and how it is served by something that has only `generate`."""
