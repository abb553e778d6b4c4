"""A/B tests: the difference of each variant from its control, with an always-valid confidence interval."""
