from hypothesis import settings

import distamp  # noqa: F401  (before any test imports TensorFlow, as in train.py)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
