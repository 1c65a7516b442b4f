"""The second half of a route: averages over the group."""
