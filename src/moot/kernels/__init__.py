"""A handful of fused operations, each written three times: in reference/, cpu/ and cuda/."""
