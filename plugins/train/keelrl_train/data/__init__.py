"""From sources to rows, and from rows to tokens."""
