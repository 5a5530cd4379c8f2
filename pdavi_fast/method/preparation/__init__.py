"""From raw features to the rows that the networks read, and what held-out source rows say about them."""
