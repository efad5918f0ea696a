import os

from hypothesis import HealthCheck, settings

# QPOOL_TEST_EXAMPLES=2000 makes a longer, unseeded search.
examples = os.environ.get("QPOOL_TEST_EXAMPLES")
settings.register_profile(
    "qpool",
    max_examples=int(examples or 25),
    derandomize=examples is None,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("qpool")
