"""Golden test vectors, the C header that holds them, and the model that runs them."""
