"""What an audit finds, as data."""
