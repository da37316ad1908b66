"""The named cases, as TOML files."""
