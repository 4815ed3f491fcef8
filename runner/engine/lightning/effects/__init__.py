"""The side effects of a user's step, which travel with the slice's report."""
