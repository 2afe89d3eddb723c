"""Random batches for checking the attention ops, and workloads for timing them."""
