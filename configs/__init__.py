"""The shipped Hydra configs. Every default lives in these YAML files."""
