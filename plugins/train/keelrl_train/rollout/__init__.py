"""Episodes, and what answers and scores them."""
