"""The batches that an audit runs, and the measurements that several checks take on them."""
