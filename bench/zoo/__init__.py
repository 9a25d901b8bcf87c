"""Many kinds of model, each beside both peers."""
