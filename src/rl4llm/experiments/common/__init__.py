"""What the experiments share: their shape, their data, their wording and their panels."""
