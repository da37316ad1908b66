"""Small tools that every layer above may use: dtypes and ragged indices, hashed random numbers, choices."""
