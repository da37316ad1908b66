"""The feature names of release 0.1.0.

They stay as they were, since a contract such as `dict.fromkeys(FEATURES, True)` must not declare later ones.
"""

OPTIONS = ("window", "soft_cap", "sinks", "rope", "fp8_cache", "fp8_out")
FEATURES = (
    *("paged", "mla", "causal", "non_causal", "prefill", "no_queries", "no_keys", "more_queries_than_keys"),
    *OPTIONS,
    *("nhd", "hnd", "pointers", "strided", "nan_slots"),
)
