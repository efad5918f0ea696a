"""Golden test vectors, and the C header that holds them."""
