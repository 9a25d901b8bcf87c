"""What `./dev` runs. Only the standard library is used, since it runs before anything is installed."""
