"""Users' code: loading it, calling it, and noticing what it depends on."""
