"""The first half of a route: averages over one response."""
